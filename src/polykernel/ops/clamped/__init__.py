"""The gated activation of GPT-OSS's experts. Backward recomputes it, so only the input is saved."""

import torch
from torch import Tensor

from ...runtime.plan import Buffer, Plan
from .._checks import check_number, check_tensor, rounded_to
from .._op import operator
from .._plans import planned
from . import reference


def clamped_swiglu(x: Tensor, alpha: float = 1.702, limit: float = 7.0) -> Tensor:
    """`gate * sigmoid(alpha * gate) * (linear + 1)`, where gate and linear alternate in the last dimension.

    First the gate is clamped to at most `limit`, and the linear part to between `-limit` and `limit`. As with
    `torch.clamp`, a value at the limit has a gradient, and NaN stays NaN and has none.
    """
    return _clamped_swiglu(x, alpha, limit)


@operator(reference=reference.clamped_swiglu)
def _clamped_swiglu(x: Tensor, alpha: float, limit: float) -> Tensor:
    _launch(x, result := x.new_empty(*x.shape[:-1], x.shape[-1] // 2), None, alpha, limit)
    return result


@_clamped_swiglu.check
def _(x: Tensor, alpha: float, limit: float) -> None:
    check_tensor("x", x, min_dims=1)
    if x.shape[-1] % 2:
        raise ValueError(f"x must have an even last dimension, for its pairs; got {tuple(x.shape)}")
    check_number("alpha", alpha)
    check_number("limit", limit, minimum=0)


@_clamped_swiglu.backward()
def _(grad: Tensor, x: Tensor, alpha: float, limit: float) -> list[Tensor]:
    _launch(x, grad, d_x := x.new_empty(x.shape), alpha, limit)
    return [d_x]


@planned
def _launch(plan: Plan, x: Buffer, result: Buffer, d_x: Buffer | None, alpha: float, limit: float) -> None:
    limit = rounded_to(x.dtype, limit)  # torch clamps in the tensor's dtype.
    plan.kernels(__package__).run(plan, plan.rows(x), plan.rows(result), d_x, float(alpha), limit)
