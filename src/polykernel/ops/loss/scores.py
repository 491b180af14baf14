"""A target's log-probability with all that trainers log beside it, from one pass over the logits.

Below a frozen head, each token's gradient is known in forward up to its own factor. So forward makes it, and
backward only scales the rows: two GEMMs, where any other per-token loss takes three.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..._compat.autograd import fast_apply
from .._context import needs_reference_backward, runs_directly
from .._gradients import pull_back, spread
from . import checks, reference
from .chunks import default_workspace, plan_loop
from .layout import Formula, Head, HeadNeeds, Tokens
from .linear import lacks_kernels, row_loss, unwatched
from .loop import ChunkLoop, Gradients, aligned, check_targets


class Scores(NamedTuple):
    """For each token, in fp32. Only the first two have gradients."""

    log_probs: Tensor
    entropies: Tensor
    predictions: Tensor
    means: Tensor
    """Of the logits as the softmax sees them."""
    collisions: Tensor
    """The sum of the squared probabilities."""


def linear_scores(head: Head, target: Tensor, formula: Formula) -> Scores:
    """For eager calls on flat tokens that `runs_in_chunks`, none of which is ignored."""
    checks.check_linear(head, target, formula.ignore_index)
    check_targets(target, head.linear_weight.shape[0], formula.ignore_index)
    return Scores(*_apply_scores(*head, aligned(target), formula, torch.is_grad_enabled()))


def _run(
    head: Head, tokens: Tokens[Tensor], formula: Formula, needs: HeadNeeds, falls_back: bool
) -> Gradients:
    # Forward has the same chunks with gradients and without, so that a reference gets its policy's bits.
    workspace, (x, weight, _) = default_workspace(head, falls_back, is_frozen=not needs.needs_weight), head
    chunks = plan_loop(
        weight.shape, x.element_size(), workspace, needs, falls_back, None, len(x), gathers=False
    )
    return ChunkLoop(head, tokens, None, needs, chunks, row_loss(None, formula, workspace, falls_back)).run()


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        formula: Formula,
        records: bool,
    ) -> tuple[Tensor, ...]:
        losses, entropies, means, collisions = (x.new_empty(len(x), dtype=torch.float32) for _ in range(4))
        outputs = {"entropies": entropies, "predictions": torch.empty_like(target), "means": means}
        # fp16 gradients must wait for the loss scale.
        is_ahead = records and ctx.needs_input_grad[:3] == (True, False, False) and x.dtype != torch.float16
        unit = losses.new_full((), -1.0) if is_ahead else None
        tokens = Tokens(target, unit, losses=losses, collisions=collisions, **outputs)
        ctx.formula, ctx.falls_back = formula, lacks_kernels(x)
        d_input, *_ = _run(Head(x, weight, bias), tokens, formula, HeadNeeds(is_ahead), ctx.falls_back)
        ctx.save_for_backward(x, weight, bias, target, d_input if is_ahead else None)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(tokens.predictions, means, collisions)
        return 0.0 - losses, *outputs.values(), collisions

    @staticmethod
    def backward(ctx: Any, d_log_probs: Any, d_entropies: Any, *_: object) -> tuple[Tensor | None, ...]:
        (*tensors, target, ahead), needs = ctx.saved_tensors, HeadNeeds(*ctx.needs_input_grad[:3])
        grads: list[Any] = [each if each is None else each.to_dense() for each in (d_log_probs, d_entropies)]
        gradients: Sequence[Any] = (None,) * 3
        if needs_reference_backward(grads):
            gradients = _by_reference(Head(*tensors), target, ctx.formula, needs, grads)
        elif ahead is not None and d_entropies is None and d_log_probs is not None:
            gradients = (ahead * grads[0][:, None]).to(ahead.dtype), None, None
        elif d_log_probs is not None or d_entropies is not None:
            scratch = [target.new_empty(len(target), dtype=torch.float32) for _ in range(2)]
            d_losses, entropies = grads[0] if grads[0] is None else -grads[0], grads[1] is not None
            tokens = Tokens(
                target, d_losses, None, grads[1], scratch[0], None, scratch[1] if entropies else None
            )
            falls_back = ctx.falls_back or not runs_directly(grads)
            gradients = _run(unwatched(Head(*tensors)), tokens, ctx.formula, needs, falls_back)
        return (
            *(each if need else None for each, need in zip(gradients, needs, strict=True)),
            None,
            None,
            None,
        )


_apply_scores = fast_apply(_Scores)


def _by_reference(
    head: Head, target: Tensor, formula: Formula, needs: HeadNeeds, grads: Sequence[Any]
) -> Sequence[Tensor | None]:
    def scores(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        return reference.log_probs_of(functional.linear(x, weight, bias), target, formula, True)

    return spread(pull_back(scores, head, needs, *grads), needs)
