"""The operator. It saves q and k as they came, and backward recomputes their statistics."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.plan import Buffer, Plan
from .._gradients import pull_back, spread
from .._op import Derivative, Gradients, Needs, operator
from .._plans import planned
from ..norm.operators import check_rms_norm, rms_dtype, rms_formula
from ..rope.layout import Turn
from ..rope.operators import (
    Pair,
    check_rope,
    constants,
    empty_heads,
    empty_result,
    has_same_tokens,
    is_swapped,
)
from . import reference
from .layout import NormedRope, Options, Side

WIDEST_HEAD = 1024  # A head must fit one tile on every chip.
SideBuffers = tuple[Buffer, Buffer, Buffer, Buffer | None, Buffer | None]


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    q_weight: Tensor
    k_weight: Tensor
    cos: Tensor
    sin: Tensor


def _reference(of: Operands, options: Options) -> Pair:
    return reference.rms_norm_rope(of.q, of.k, of.q_weight, of.k_weight, of.cos, of.sin, *options)


@operator(reference=_reference, behind_one_output=["q", "k"])
def rms_norm_rope(of: Operands, options: Options) -> Pair:
    tables = torch.promote_types(of.cos.dtype, of.sin.dtype)
    normed = (
        rms_dtype(of.q.dtype, of.q_weight, options.casting),
        rms_dtype(of.k.dtype, of.k_weight, options.casting),
    )
    return _forward(of, options, *(torch.promote_types(each, tables) for each in normed))


def _forward(of: Operands, options: Options, q_dtype: torch.dtype, k_dtype: torch.dtype) -> Pair:
    q, k = empty_result(of.q, of.cos, q_dtype), empty_result(of.k, of.cos, k_dtype)
    _launch([(of.q, of.q_weight, q, None, None), (of.k, of.k_weight, k, None, None)], of.cos, of.sin, options)
    return q, k


@rms_norm_rope.check
def _(of: Operands, options: Options) -> None:
    check_rope(of.q, of.k, of.cos, of.sin, options.unsqueeze_dim, options.interleaved)
    for x, weight in ((of.q, of.q_weight), (of.k, of.k_weight)):
        check_rms_norm(x, weight, options.eps, options.offset, options.casting)


@rms_norm_rope.accepts
def _(of: Operands, options: Options) -> bool:
    size = of.q.shape[-1]
    fits = has_same_tokens(of.q, of.k, of.cos, of.sin, options.unsqueeze_dim, options.interleaved)
    return bool(fits and size == of.k.shape[-1] and size % 2 == 0 and size <= WIDEST_HEAD)


@rms_norm_rope.derivative
def _(needs: Needs, result: Pair, of: Operands, options: Options) -> Derivative:
    needs_q, needs_k, needs_q_weight, needs_k_weight, needs_cos, needs_sin, *_ = needs
    needs_weights, tables = needs_q_weight or needs_k_weight, (needs_cos, needs_sin)

    def backward(grad_q: Tensor | None, grad_k: Tensor | None, *saved: Tensor) -> Gradients:
        of = Operands(*saved)
        gradients: list[Tensor | None] = [None] * 4
        if needs_weights or needs_q or needs_k:
            d_q = torch.zeros_like(of.q) if grad_q is None else grad_q
            d_k = torch.zeros_like(of.k) if grad_k is None else grad_k
            for index, gradient in enumerate(_rms_norm_rope_backward(d_q, d_k, needs_weights, of, options)):
                if needs[index] and (grad_k if index % 2 else grad_q) is not None:
                    gradients[index] = gradient
        if needs_cos or needs_sin:
            gradients += spread(_pull_back(of, options, [*[False] * 4, *tables], grad_q, grad_k), tables)
        return gradients

    varies = needs_q or needs_q_weight, needs_k or needs_k_weight
    return Derivative(backward, of, () if needs_cos or needs_sin else constants(result, *varies))


def _cast_reference(of: Operands, options: Options, dtype: torch.dtype) -> Pair:
    q, k = _reference(of, options)
    return q.to(dtype), k.to(dtype)


@operator(reference=_cast_reference, behind_one_output=["q", "k"])
def cast_rms_norm_rope(of: Operands, options: Options, dtype: torch.dtype) -> Pair:
    """With fp32 results rounded to `dtype`, as autocast would round them next."""
    return _forward(of, options, dtype, dtype)


cast_rms_norm_rope.extends(rms_norm_rope)


def _pull_back(of: Operands, options: Options, needs: Needs, *grads: Tensor | None) -> list[Tensor]:
    return pull_back(lambda *tensors: _reference(Operands(*tensors), options), of, needs, *grads)


def _gradients(grad_q: Tensor, grad_k: Tensor, weights: bool, of: Operands, options: Options) -> list[Tensor]:
    return _pull_back(of, options, (True, True, weights, weights, False, False), grad_q, grad_k)


@operator(reference=_gradients)
def _rms_norm_rope_backward(
    grad_q: Tensor, grad_k: Tensor, needs_weights: bool, of: Operands, options: Options
) -> list[Tensor]:
    d_q, d_k = (empty_heads(x, is_swapped(x), x.dtype) for x in (of.q, of.k))
    d_weights = [weight.new_empty(weight.shape) for weight in (of.q_weight, of.k_weight) if needs_weights]
    d_q_weight, d_k_weight = spread(d_weights, (needs_weights, needs_weights))
    sides = (of.q, of.q_weight, d_q, grad_q, d_q_weight), (of.k, of.k_weight, d_k, grad_k, d_k_weight)
    _launch([*sides], of.cos, of.sin, options)
    return [d_q, d_k, *d_weights]


@planned
def _launch(plan: Plan, tensors: list[SideBuffers], cos: Buffer, sin: Buffer, options: Options) -> None:
    eps, offset, casting, unsqueeze_dim, interleaved = options
    q, k = (
        Side(x, plan.unit_stride(weight), rms_dtype(x.dtype, weight, casting), result, grad, d_weight)
        for x, weight, result, grad, d_weight in tensors
    )
    work = NormedRope(rms_formula(eps, offset, casting), (q, k), cos, sin, Turn(unsqueeze_dim, interleaved))
    kernels = plan.kernels(__package__)
    (kernels.backward if q.grad else kernels.forward)(plan, work)
