"""The head and its loss as differentiable operators.

Where each token's incoming gradient is unknown, backward sweeps again, which makes four products. A reduced
loss knows them up to one factor, so its forward makes the gradients too, and backward only scales them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._context import needs_reference_backward, runs_directly
from .._operator import pull_back_used, spread
from .._procedure import Procedure
from . import reference
from .head import Head, empty_gradients
from .layout import Formula
from .plain import FORMULA
from .reduction import empty_tokens, widened
from .rows import rescale
from .sweep import Settings, sweep

# Every operator here begins with these arguments.
_SHARED = (
    "Tensor input, Tensor linear_weight, Tensor? bias, Tensor target, Tensor? weight, Tensor? kept, "
    f"{FORMULA}, bool has_squares, bool has_entropies, bool predicts, int workspace_bytes, bool finds_kept"
)
_TENSOR_COUNT, _SHARED_COUNT = 6, 15
_NEEDS = "bool needs_input, bool needs_weight, bool needs_bias"


def _unpack(args: Sequence[Any]) -> tuple[Head, Tensor, Tensor | None, Tensor | None, Formula, Settings]:
    return Head(*args[:3]), args[3], args[4], args[5], Formula(*args[6:10]), Settings(*args[10:_SHARED_COUNT])


def _tokens(*args: Any) -> tuple[Tensor, ...]:
    return tuple(sweep(*_unpack(args))[0])


def _fake_tokens(*args: Any) -> tuple[Tensor, ...]:
    return tuple(empty_tokens(args[0], args[0].shape[0], *_unpack(args)[-1][:3]))


def _save_tokens(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:_TENSOR_COUNT])
    ctx.options, settings = inputs[_TENSOR_COUNT:], _unpack(inputs)[-1]
    ctx.mark_non_differentiable(
        *(field for field, has in zip(output[1:3], settings, strict=False) if not has)
    )


def _tokens_backward(ctx: Any, *grads: Tensor | None) -> Sequence[Tensor | None]:
    if all(grad is None for grad in grads[:3]):
        return []
    args, upstream, needs = (*ctx.saved_tensors, *ctx.options), grads[:3], ctx.needs_input_grad[:3]
    if needs_reference_backward(upstream):
        return _reference_gradients(args, upstream, needs)
    return _only(needs, _GRADIENTS(*args, *upstream, *needs))


def _reference_gradients(
    args: Sequence[Any], upstream: Sequence[Any], needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    head, target, weight, _, formula, _ = _unpack(args)

    def measure(*head: Any) -> Sequence[Tensor]:
        return reference.token_losses(functional.linear(*head), target, weight, formula)

    upstream = [None if grad is None else grad.expand(target.shape) for grad in upstream]
    return spread(pull_back_used(measure, head, needs, upstream), needs)


def _gradients(*args: Any) -> tuple[Tensor, ...]:
    return tuple(sweep(*_unpack(args), upstream=args[-6:-3], needs=args[-3:])[1])


def _fake_gradients(*args: Any) -> tuple[Tensor, ...]:
    return tuple(empty_gradients(Head(*args[:3]), args[-3:]))


def _reduced(*args: Any) -> tuple[Tensor, ...]:
    loss_factor, square_factor = args[-5:-3]
    tokens, gradients = sweep(*_unpack(args), upstream=(loss_factor, square_factor, None), needs=args[-3:])
    loss = widened(tokens.losses).sum() * loss_factor
    if square_factor is not None:
        loss += widened(tokens.squares).sum() * square_factor
    return loss.float(), tokens.squares, tokens.predictions, *gradients


def _fake_reduced(*args: Any) -> tuple[Tensor, ...]:
    losses, squares, _, predictions = _fake_tokens(*args)
    return losses.new_empty(()), squares, predictions, *_fake_gradients(*args)


def _save_reduced(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:_TENSOR_COUNT], *inputs[-5:-3])
    ctx.mark_non_differentiable(*output[1:])
    ctx.options, ctx.made, ctx.gradients = inputs[_TENSOR_COUNT:_SHARED_COUNT], inputs[-3:], output[3:]


def _reduced_backward(ctx: Any, grad: Tensor | None, *_: Any) -> Sequence[Tensor | None]:
    if grad is None:
        return []
    *tensors, loss_factor, square_factor = ctx.saved_tensors
    # They are handed on once. Autograd adopts a gradient that nobody else holds, and copies any other.
    needs, gradients, ctx.gradients = ctx.needs_input_grad[:3], ctx.gradients, None
    args = (*tensors, *ctx.options)
    if needs_reference_backward([grad]):
        upstream = grad * loss_factor, None if square_factor is None else grad * square_factor, None
        return _reference_gradients(args, upstream, needs)
    if gradients is None or any(need and not made for need, made in zip(needs, ctx.made, strict=True)):
        gradients = _GRADIENTS(*args, loss_factor, square_factor, None, *needs)
    return [None if gradient is None else _scaled(gradient, grad) for gradient in _only(needs, gradients)]


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    if runs_directly((gradient, factor)):
        rescale(gradient, factor)
        return gradient
    # Multiplied as it is, a half-precision tensor on a GPU would round the factor.
    return (gradient.to(torch.float32) * factor).to(gradient.dtype)


def _only(needs: Sequence[bool], gradients: Sequence[Tensor]) -> list[Tensor | None]:
    return [gradient if need else None for gradient, need in zip(gradients, needs, strict=True)]


LINEAR_TOKEN_LOSSES = Procedure(
    f"linear_token_losses({_SHARED}) -> (Tensor, Tensor, Tensor, Tensor)",
    _tokens,
    _fake_tokens,
    _save_tokens,
    _tokens_backward,
)
_GRADIENTS = Procedure(
    f"linear_token_losses_backward({_SHARED}, Tensor? d_losses, Tensor? d_squares, Tensor? d_entropies, "
    f"{_NEEDS}) -> (Tensor, Tensor, Tensor)",
    _gradients,
    _fake_gradients,
)
LINEAR_REDUCED_LOSS = Procedure(
    f"linear_cross_entropy({_SHARED}, Tensor loss_factor, Tensor? square_factor, {_NEEDS}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _reduced,
    _fake_reduced,
    _save_reduced,
    _reduced_backward,
)
