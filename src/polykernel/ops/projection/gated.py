"""A gated activation and the linear layers round it. Backward recomputes the activation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat.engine import wanted_gradients
from .. import gemm
from .._context import autocast_dtype, dense
from .._gemm import linear, mm
from .._gradients import autograd_function
from ..activation.gating import Gating
from ..lora.reference import weight_gradient
from .conditions import has_kernel, is_ordinary_backward
from .linear import Product, apply_linear, cast_once, linear_gradients, note_versions, rows_of, saved_tensors


def project_gated(
    gating: Gating, tensors: tuple[Tensor, ...], weight: Tensor, bias: Tensor | None
) -> Tensor | None:
    """`linear(gating(*tensors), weight, bias)`, or None where it would save nothing or no kernel serves."""
    first, parameters = tensors[0], [weight, bias]
    if not (weight.requires_grad and all(type(t) is Tensor and t.requires_grad for t in tensors)):
        return None
    if first.dim() < 2 or not first.is_contiguous() or not has_kernel(first):
        return None
    if dtype := autocast_dtype(first):
        if dtype != first.dtype or (copies := cast_once(parameters, dtype)) is None:
            return None
        parameters = copies
    output: Tensor = _apply(gating, *parameters, *tensors)
    return output


def _forward(ctx: Any, gating: Gating, weight: Tensor, bias: Tensor | None, *tensors: Tensor) -> Tensor:
    ctx.save_for_backward(weight, *tensors)
    ctx.gating = gating
    return apply_linear(gating(*tensors), weight, bias)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (weight, *tensors), needs = ctx.saved_tensors, wanted_gradients(ctx)[1:3]
    return None, *_gradients(ctx.gating, grad, weight, tensors, needs, is_ordinary_backward([grad]))


def _gradients(
    gating: Gating,
    grad: Any,
    weight: Tensor,
    tensors: list[Any],
    needs: Sequence[bool],
    is_ordinary: bool,
    of_weights: Product = mm,
) -> list[Any]:
    """Of the weight and the bias, if they are needed, and of the tensors."""
    rows = rows_of(*dense((grad,)))
    d_product = mm(rows, weight).view(*tensors[0].shape[:-1], -1)
    if is_ordinary:
        *gradients, product = gating.gradients_and_result(d_product, *tensors)
    else:
        gradients, product = gating.gradients(d_product.to(weight.dtype), *tensors), gating(*tensors)
    del d_product
    d_weight = of_weights(rows.t(), product.flatten(0, -2)) if needs[0] else None
    return [d_weight, rows.sum(0) if needs[1] else None, *gradients]


def gated_mlp(gating: Gating, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor | None:
    """The whole MLP, for three weights without biases, in one node or none. None if its parts must run."""
    trains = torch.is_grad_enabled()
    if trains and not (gate.requires_grad and up.requires_grad and down.requires_grad):
        return None
    originals: tuple[Tensor, ...] = ()
    if dtype := autocast_dtype(x):
        if not trains or (copies := cast_once((gate, up, down), dtype)) is None:
            return None
        if x.is_cuda and gate.dtype is up.dtype is down.dtype is torch.float32:
            originals = gate, up, down
        x, (gate, up, down) = x.to(dtype), copies
    if gate.shape != up.shape or not gate.numel() or not has_kernel(x):
        return None
    if not trains:
        return linear(_activation(gating, x, gate, up, keeps=False)[0], down)
    return _apply_mlp(x, gate, up, down, gating, *originals)  # type: ignore[no-any-return]


def _activation(gating: Gating, x: Tensor, gate: Tensor, up: Tensor, *, keeps: bool) -> Sequence[Tensor]:
    """And if it `keeps` them, its factors."""
    if found := gemm.gated(gating, x, gate, up, keeps=keeps):
        return found
    factors = linear(x, gate), linear(x, up)
    return gating(*factors), *(factors if keeps else ())


def _forward_mlp(
    ctx: Any, x: Tensor, gate: Tensor, up: Tensor, down: Tensor, gating: Gating, *_: Tensor
) -> Tensor:
    """After `gating` come any fp32 weights that autocast has copied, whose gradients the GEMMs can write."""
    (product, *factors), ctx.gating, ctx.shape = _activation(gating, x, gate, up, keeps=True), gating, x.shape
    ctx.save_for_backward(*(saved := (x, gate, up, down, *factors)))
    note_versions(ctx, saved)
    return linear(product, down)


def _backward_mlp(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (of_x, of_gate, of_up, of_down, _, *originals), again = wanted_gradients(ctx), torch.is_grad_enabled()
    reads = again or of_gate or of_up, again or of_x, again or of_x, True, True, True
    x, gate, up, down, *factors = saved_tensors(ctx, lambda: reads)
    if again:  # The saved ones have no graph.
        factors = [linear(x, gate), linear(x, up)]
    is_ordinary = is_ordinary_backward([grad])
    of_weights = _in_fp32 if originals and is_ordinary else mm
    d_down, _, *grads = _gradients(ctx.gating, grad, down, factors, (of_down, False), is_ordinary, of_weights)
    rows, needs = x.flatten(0, -2) if reads[0] else None, (of_x, of_gate, False, of_up, False)
    d_x, d_gate, _, d_up, _ = linear_gradients(grads, rows, (gate, up), needs, is_ordinary, of_weights)
    d_x, d_weights = d_x.view(ctx.shape) if of_x else None, (d_gate, d_up, d_down)
    if of_weights is _in_fp32:
        return d_x, None, None, None, None, *d_weights
    return d_x, *d_weights, None, *[None] * len(originals)


def _in_fp32(left: Tensor, right: Tensor) -> Tensor:
    return weight_gradient(left.t(), right, torch.float32)


_apply = autograd_function("gated_projection", _forward, _backward)
_apply_mlp = autograd_function("gated_mlp", _forward_mlp, _backward_mlp)
