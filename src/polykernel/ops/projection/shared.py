"""Several linear layers on one input. Its gradient is summed by the GEMMs themselves."""

from collections.abc import Sequence
from itertools import repeat
from operator import and_, is_not
from typing import Any

from torch import Tensor, is_grad_enabled

from ..._compat.engine import wanted_gradients
from ..._compat.unused_outputs import has_gradient_hooks, pass_over_unused
from .._context import autocast_dtype, dense
from .._gemm import linear
from .._gradients import autograd_function
from .conditions import is_ordinary_backward
from .linear import apply_linear, cast_once, linear_gradients, note_versions, saved_tensors


def project_shared(x: Tensor, parameters: Sequence[Tensor | None]) -> tuple[Tensor, ...] | None:
    """`linear(x, weight, bias)` for each weight and bias, which alternate. None if they must go singly."""
    # From a leaf, each output could have a backward of its own, which one node would not allow.
    # And that node reaches the parameters of an unused output too, whose hooks would get None.
    if x.is_leaf or has_gradient_hooks(parameters):
        return None
    if dtype := autocast_dtype(x):
        if (copies := cast_once(parameters, dtype)) is None:
            return None
        x, parameters = x.to(dtype), copies
    outputs: tuple[Tensor, ...] = _apply(x, *parameters)
    return outputs


def project_one(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """It saves what torch's own would, and the same in a checkpoint's recomputation."""
    if dtype := autocast_dtype(x):
        x, weight, bias = x.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype)
    return _apply(x, weight, bias)[0] if is_grad_enabled() else linear(x, weight, bias)  # type: ignore[no-any-return]


def _forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
    weights, ctx.shape = parameters[::2], x.shape
    ctx.save_for_backward(x if any(ctx.needs_input_grad[1::2]) else None, *weights)
    note_versions(ctx, (x, *weights))
    ctx.set_materialize_grads(False)
    return tuple(map(apply_linear, repeat(x), weights, parameters[1::2]))


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    grads, needs = dense(grads), wanted_gradients(ctx)
    used = [*map(is_not, grads, repeat(None))]
    reads_x = any(map(and_, used, needs[1::2]))
    x, *weights = saved_tensors(ctx, lambda: [reads_x, *(needs[0] and each for each in used)])
    rows = x.flatten(0, -2) if reads_x else None
    gradients = linear_gradients(grads, rows, weights, needs, is_ordinary_backward(grads))
    if gradients[0] is not None:
        gradients[0] = gradients[0].view(ctx.shape)
    if not all(used):
        pass_over_unused(ctx, gradients, ctx.needs_input_grad)
    return tuple(gradients)


_apply = autograd_function("shared_projection", _forward, _backward)
