"""Recurrences with a matrix for a state: the gated delta rule, and Mamba 2's scan, which has no delta."""

import math

from torch import Tensor

from .._checks import as_python, check_number
from .._context import own_operator
from .._documents import checked
from . import checks, reference
from .operators import scan, step
from .reference import SSD, Inputs, Options


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """For each token, `S *= exp(g)`, then `S += outer(k, beta * (v - k @ S))`, and out comes `scale * q @ S`.

    `q` and `k` are `[B, T, H, K]`, `v` is `[B, T, HV, V]`, and `g` and `beta` are `[B, T, HV]`. Each of `H`
    heads serves consecutive ones of `HV`. It gives the outputs and the final states, `[documents, HV, K, V]`
    in fp32. Each row is a document, unless `cu_seqlens` splits a single one. `scale` is `K ** -0.5` by
    default. `normalize_qk` divides `q` and `k` by `sqrt(sum(x ** 2) + 1e-6)`.

    >>> import torch
    >>> k, v = torch.ones(1, 3, 1, 1), torch.tensor([2.0, 6.0, 4.0]).view(1, 3, 1, 1)
    >>> gated_delta_rule(k, k, v, torch.zeros(1, 3, 1), torch.full((1, 3, 1), 0.5))[0].flatten()
    tensor([1.0000, 3.5000, 3.7500])
    """
    checks.check_delta_rule(q, k, v, g, beta, "initial_state", initial_state, cu_seqlens, axes=2)
    options = _delta_options(q, scale, normalize_qk)
    if own := own_operator("gated_delta_rule", (q, k, v, g, beta, initial_state, cu_seqlens)):
        return own(q, k, v, g, beta, scale, normalize_qk, initial_state, cu_seqlens)  # type: ignore[no-any-return]
    q, k, v = _in_one_dtype(q, k, v)
    return scan(Inputs(q, k, v, g, beta, None, initial_state, checked(cu_seqlens, q)), options)


def gated_delta_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
) -> Tensor:
    """`gated_delta_rule` with no axis `T`. It updates `state` in place, and has no gradient."""
    checks.check_delta_rule(q, k, v, g, beta, "state", state, None, axes=1)
    tensors = (each.detach() for each in (q, k, v, g, beta))
    return step(*tensors, None, state.detach(), _delta_options(q, scale, normalize_qk))  # type: ignore[call-arg, arg-type]


def ssd_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """For each token, `S = exp(dt * A) * S + outer(dt * x, B)`, and the output is `S @ C + D * x`.

    `x` is `[B, T, H, P]`, `dt` is `[B, T, H]`, `B` and `C` are `[B, T, groups, N]`, and `A`, `D` and
    `dt_bias` are `[H]`. `dt` first gets its bias, its softplus and its limits. It gives the outputs and the
    final states, `[documents, H, P, N]` in fp32. Each row is a document, unless `cu_seqlens` splits one.

    >>> import torch
    >>> x = torch.ones(1, 3, 1, 1)
    >>> ssd_scan(x, torch.ones(1, 3, 1), torch.zeros(1), x, x)[0].flatten()
    tensor([1., 2., 3.])
    """
    checks.check_ssd(x, dt, A, B, C, D, dt_bias, "initial_state", initial_state, cu_seqlens, axes=2)
    if own := own_operator("ssd_scan", (x, dt, A, B, C, D, dt_bias, initial_state, cu_seqlens)):
        return own(x, dt, A, B, C, D, dt_bias, dt_softplus, dt_limit, initial_state, cu_seqlens)  # type: ignore[no-any-return]
    dt = reference.time_steps(dt, dt_bias, bool(dt_softplus), dt_limit)
    (C, B, x), state = _in_one_dtype(C, B, x), None if initial_state is None else initial_state.mT
    output, state = scan(Inputs(C, B, x, dt * A, dt, D, state, checked(cu_seqlens, x)), SSD)
    return output, state.mT


def ssd_step(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    state: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
) -> Tensor:
    """`ssd_scan` with no axis `T`. It updates `state` in place, and has no gradient."""
    checks.check_ssd(x, dt, A, B, C, D, dt_bias, "state", state, None, axes=1)
    dt = reference.time_steps(dt, dt_bias, bool(dt_softplus), dt_limit)
    tensors = (None if each is None else each.detach() for each in (C, B, x, dt * A, dt, D, state.mT))
    return step(*tensors, SSD)  # type: ignore[call-arg, arg-type]


def _delta_options(q: Tensor, scale: float | None, normalize_qk: bool) -> Options:
    scale = max(int(q.shape[-1]), 1) ** -0.5 if scale is None else as_python(scale)
    check_number("scale", scale)
    return Options(True, bool(normalize_qk), float(scale))


def _in_one_dtype(*tensors: Tensor) -> list[Tensor]:
    """As the products would be: autocast's, or else the widest."""
    dtype = reference.operands_dtype(*tensors)
    return [each.to(dtype) for each in tensors]
