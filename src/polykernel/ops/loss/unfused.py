"""Cross entropy of logits that are in memory: one pass forward, and one backward."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._context import needs_reference_backward, runs_directly
from .._gradients import pull_back
from .._op import Derivative, Needs, operator
from . import reference, rows
from .layout import Formula, Outputs, Tokens
from .loop import check_targets, empty_outputs, with_outputs

# The tokens' losses, squares, predictions and statistics.
Results = tuple[Tensor, Tensor, Tensor, Tensor]


class Settings(NamedTuple):
    has_squares: bool
    predicts: bool
    overwrites: bool


def _reference(
    logits: Tensor, target: Tensor, weight: Tensor | None, formula: Formula, settings: Settings
) -> Results:
    asked = settings.has_squares, False, settings.predicts
    outputs = reference.outputs_of(logits, target, weight, formula, *asked)
    peak = (z := reference.transformed(logits, formula)).amax(1)
    weights = torch.full_like(peak, z.shape[1]) if weight is None else weight.sum().expand_as(peak)
    statistics = torch.stack([peak, (z - peak[:, None]).exp().sum(1), weights], dim=1)
    return outputs.losses, outputs.squares, outputs.predictions, statistics


@operator(reference=_reference, runs_anywhere=True)
def cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, formula: Formula, settings: Settings
) -> Results:
    losses, squares, predictions, statistics = results = _empty(logits, target, weight, formula, settings)
    outputs = Outputs(losses, squares, losses[:0], predictions)
    tokens = with_outputs(Tokens(target, statistics=statistics), outputs)
    check_targets(target, logits.shape[1], formula.ignore_index)
    rows.cross_entropy(weight, formula, logits, None, 0, tokens)
    return results


@cross_entropy.fake
def _empty(
    logits: Tensor, target: Tensor, weight: Tensor | None, formula: Formula, settings: Settings
) -> Results:
    outputs = empty_outputs(logits, count := logits.shape[0], settings.has_squares, False, settings.predicts)
    statistics = logits.new_empty(count, 3, dtype=torch.float32)
    return outputs.losses, outputs.squares, outputs.predictions, statistics


@cross_entropy.derivative
def _(
    needs: Needs,
    result: Results,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    formula: Formula,
    settings: Settings,
) -> Derivative:
    _, squares, _, statistics = result
    constants = [statistics] if settings.has_squares else [statistics, squares]
    return Derivative(partial(_backward, formula, settings), (logits, target, weight, statistics), constants)


def _backward(formula: Formula, settings: Settings, *tensors: Tensor) -> Sequence[Tensor]:
    d_losses, d_squares, _, _, logits, target, weight, statistics = tensors
    if needs_reference_backward((d_losses, d_squares)):
        losses = partial(reference.token_losses, target=target, weight=weight, formula=formula)
        return pull_back(losses, [logits], [True], d_losses, d_squares)
    if settings.overwrites and runs_directly(tensors) and _rows_are_apart(logits):
        # Whoever else saved the logits now gets autograd's error, and not their gradient in their place.
        torch.autograd.graph.increment_version(logits)
        tokens = Tokens(target, d_losses, d_squares, statistics=statistics)
        return [_gradient_into(logits.detach(), logits, weight, formula, tokens)]
    return [_cross_entropy_backward(logits, target, weight, statistics, d_losses, d_squares, formula)]


@operator()
def _cross_entropy_backward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    d_losses: Tensor | None,
    d_squares: Tensor | None,
    formula: Formula,
) -> Tensor:
    tokens = Tokens(target, d_losses, d_squares, statistics=statistics)
    return _gradient_into(logits.new_empty(logits.shape), logits, weight, formula, tokens)


_cross_entropy_backward.fake(lambda logits, *_: logits.new_empty(logits.shape))


def _gradient_into(
    out: Tensor, logits: Tensor, weight: Tensor | None, formula: Formula, tokens: Tokens[Tensor]
) -> Tensor:
    check_targets(tokens.target, logits.shape[1], formula.ignore_index)
    rows.cross_entropy(weight, formula, logits, out, 0, tokens)
    return out


def _rows_are_apart(logits: Tensor) -> bool:
    return logits.stride(1) == 1 and (logits.shape[0] == 1 or logits.stride(0) >= logits.shape[1])
