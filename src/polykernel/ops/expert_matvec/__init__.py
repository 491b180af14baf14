"""The chosen experts' linear layers on a few tokens, with no sort, for `generate`."""

from typing import Any

import torch
from torch import Tensor

from ...runtime import backends
from ...runtime.plan import Buffer, Plan
from .._checks import INTEGERS, check_option, check_shape, check_tensor
from .._op import operator
from .._plans import mapped, planned
from ..matvec.reference import GATES
from ..moe.checks import check_weights
from ..moe.layout import Weights
from ..mx.formats import BLOCK
from . import reference
from .reference import Arguments

__all__ = ["Arguments", "expert_matvec"]


@operator(reference=reference.expert_matvec, runs_anywhere=True)
def expert_matvec(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    experts: Tensor,
    gates: Tensor | None,
    residual: Tensor | None,
    gate: str,
    overlaps: bool,
) -> Tensor:
    """As `grouped_matmul`, but `x` and the result are matrices, with a row for each token or each choice.

    With a `gate`, that activation of the outputs' first half multiplies the second. With `gates`, a
    `residual` may be added. It `overlaps` the kernel before it, as `matvec` does.
    """
    rows = experts.numel() if gates is None else len(experts)
    result = x.new_empty(rows, weight.shape[1] // (2 if gate else 1))
    _launch(result, x, weight, scales, bias, experts, gates, residual, gate, overlaps)
    return result


@expert_matvec.check
def _(*args: Any, **_: Any) -> None:
    x, weight, scales, bias, experts, gates, residual, gate, _overlaps = args
    check_tensor("x", x, min_dims=2)
    check_tensor("experts", experts, like=x, dtypes=INTEGERS, min_dims=2)
    check_option("gate", gate, ("", *GATES))
    width, height = check_weights("", Weights(weight, scales, bias), x), weight.shape[1]
    check_shape("experts", experts, experts.shape[:2], "a matrix")
    check_shape("x", x, (len(x) if len(x) == len(experts) else experts.numel(), width), "to fit the experts")
    if (gate and height % 2) or (gates is None and residual is not None):
        raise ValueError("a gate needs a weight with an even number of outputs, and a residual needs gates")
    sums = len(experts), height // (2 if gate else 1)
    for name, tensor, shape in (("gates", gates, experts.shape), ("residual", residual, sums)):
        if tensor is not None:
            check_tensor(name, tensor, like=x, dtypes=[x.dtype] * (name == "residual"))
            check_shape(name, tensor, shape, "to fit the experts")


@expert_matvec.accepts
def _(*args: Any, **_: Any) -> bool:
    """There is none in C++."""
    x, scales = args[0], args[2]
    fits = scales is None or (x.shape[1] % BLOCK == 0 and scales.dtype == torch.uint8)
    return fits and (not x.is_cpu or backends.forced == "triton")


@planned
def _launch(plan: Plan, result: Buffer, *args: Any) -> None:
    call = mapped(plan.contiguous, Buffer, Arguments(*args))
    call = call._replace(weight=plan.aligned(call.weight)) if call.scales else call
    # A copy would be the kernel before.
    plan.kernels(__package__).run(plan, call._replace(overlaps=call.overlaps and not plan.copies), result)
