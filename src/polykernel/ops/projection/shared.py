"""Several linear layers on one input. Its gradient is summed by the products themselves."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._context import autocast_dtype
from .._library import autograd_apply
from .conditions import has_gradient_hooks, is_ordinary_backward
from .linear import apply_linear, cast_once, rows_of


def project_shared(x: Tensor, parameters: Sequence[Tensor | None]) -> tuple[Tensor, ...] | None:
    """`linear(x, weight, bias)` for each weight and bias, which alternate. None if they must go singly."""
    # From a leaf, each output could have a backward of its own, which one node would not allow.
    if x.is_leaf or has_gradient_hooks(parameters):
        return None
    if dtype := autocast_dtype(x):
        if (copies := cast_once(parameters, dtype)) is None:
            return None
        x, parameters = x.to(dtype), copies
    outputs: tuple[Tensor, ...] = _apply(x, *parameters)
    return outputs


def _forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
    weights = parameters[::2]
    ctx.save_for_backward(x if any(ctx.needs_input_grad[1::2]) else None, *weights)
    ctx.set_materialize_grads(False)
    ctx.shape = x.shape
    return tuple(map(apply_linear, [x] * len(weights), weights, parameters[1::2]))


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    (x, *weights), needs = ctx.saved_tensors, ctx.needs_input_grad
    in_place, d_x = is_ordinary_backward(grads), None
    if x is not None:
        x = rows_of(x)
    gradients: list[Tensor | None] = []
    for grad, weight, needs_weight, needs_bias in zip(grads, weights, needs[1::2], needs[2::2], strict=True):
        if grad is None:
            gradients += (None, None)
            continue
        grad = rows_of(grad)
        gradients += (torch.mm(grad.t(), x) if needs_weight else None, grad.sum(0) if needs_bias else None)
        if d_x is None:
            d_x = torch.mm(grad, weight)
        else:
            d_x = d_x.addmm_(grad, weight) if in_place else torch.addmm(d_x, grad, weight)
    return None if d_x is None else d_x.view(ctx.shape), *gradients


_apply = autograd_apply("shared_projection", _forward, _backward)
