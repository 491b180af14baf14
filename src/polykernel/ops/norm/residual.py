"""An RMS norm whose input also goes round it. Backward's kernel adds the gradient that comes that way.

Forward's kernel also writes a copy of the input, which is what is saved. So any code may overwrite the input,
and no more memory is held. A copy on write would take far more of the host's time than this takes the device.
"""

from typing import Any

import torch
from torch import Tensor

from ..._compat.unused_outputs import pass_over_unused
from ..._compat.versions import following_writes
from ...runtime.plan import Buffer, Plan
from .._context import dense
from .._gradients import autograd_function, spread
from .._plans import planned
from .operators import plan_forward, rms_dtype, rms_formula, rms_norm_backward

Options = tuple[float, float, str]  # eps, the offset and the casting.


def rms_norm_and_input(
    x: Tensor, weight: Tensor | None, options: Options, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """The norm, cast to any `dtype`, and a view of `x`. For eager calls on plain tensors with a kernel."""
    view, normed, _ = _apply(x, weight, options, dtype)
    return normed, following_writes(view)


@planned
def _norm_and_copy(
    plan: Plan, x: Buffer, weight: Buffer | None, options: Options, dtype: Any
) -> list[Buffer]:
    normed = plan.empty(x.shape, dtype or rms_dtype(x.dtype, weight, options[2]))
    copy = plan.empty(x.shape, x.dtype)
    plan_forward(plan, rms_formula(*options), x, None, weight, None, normed, copy)
    return [normed, copy]


def _forward(ctx: Any, x: Tensor, weight: Tensor | None, options: Options, dtype: Any) -> tuple[Tensor, ...]:
    (normed, copy), ctx.options = _norm_and_copy(x, weight, options, dtype), options
    ctx.save_for_backward(copy, weight)
    ctx.set_materialize_grads(False)
    return x, normed, copy  # As an output, the copy has a graph for second derivatives.


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    (passed, grad, d_copy), needs = dense(grads), ctx.needs_input_grad[:2]
    if d_copy is not None:
        passed = d_copy if passed is None else passed + d_copy
    if grad is None:
        pass_over_unused(ctx, [passed], needs)
        return passed, None, None, None
    gradients = rms_norm_backward(grad, passed, *ctx.saved_tensors, None, *needs, False, *ctx.options)
    return *spread(gradients, needs), None, None


_apply = autograd_function("rms_norm_and_input", _forward, _backward)
