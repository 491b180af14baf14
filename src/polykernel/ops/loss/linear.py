"""The head and its cross entropy as differentiable operators.

Where each token's incoming gradient is unknown, backward runs the loop again, which makes four GEMMs. A
reduced loss knows them up to one factor, so its forward makes the gradients too, and backward scales them.
If they are larger than the logits, it stops at the logits' gradient, and backward makes the other GEMMs.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from ..._compat.autograd import saved_tensors_hooks
from ..._compat.subclasses import without_subclass_hooks
from ...runtime import backends
from ...runtime.plan import VECTOR_BYTES
from .._context import backend_for, may_wait, needs_reference_backward, runs_directly
from .._gradients import pull_back, spread
from .._op import Derivative, Needs, operator
from .._plans import new_cache
from ..gemm import gemm_tile
from . import epilogue, fallback, reference, rows
from .chunks import plan_loop
from .layout import Formula, Head, HeadNeeds, Outputs, RowLoss, Tokens, Upstream
from .loop import (
    KNOWN,
    AsyncCount,
    ChunkLoop,
    Gradients,
    aligned,
    check_targets,
    empty_outputs,
    kept_first,
    kept_tokens,
    select,
    widened,
    with_outputs,
)

Results = tuple[Tensor, Tensor, Tensor, Tensor]
# The loss, the tokens' squares and predictions, and the head's gradients.
Reduced = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]

_BACKENDS, _TILES = new_cache(), new_cache()
_WAITING: "WeakSet[_Backward]" = WeakSet()


class Labels(NamedTuple):
    target: Tensor
    weight: Tensor | None
    """Of each class."""
    kept: Tensor | None
    """From `kept_tokens`."""


class Settings(NamedTuple):
    has_squares: bool
    has_entropies: bool
    predicts: bool
    workspace_bytes: int
    finds_kept: bool
    """Whether the operator itself is to look for ignored tokens."""

    @property
    def asked(self) -> tuple[bool, bool, bool]:
        return self.has_squares, self.has_entropies, self.predicts


class Factors(NamedTuple):
    """Of the sums of the tokens' losses and of their squares."""

    loss_factor: Tensor
    square_factor: Tensor | None


def lacks_kernels(x: Tensor) -> bool:
    if is_compiling():
        return backend_for(backends.forced, x.device, (x.dtype,)) == "reference"
    if (key := (backends.forced, x.device, (x.dtype,))) not in _BACKENDS:
        _BACKENDS[key] = backend_for(*key)
    return bool(_BACKENDS[key] == "reference")


def row_loss(weight: Tensor | None, formula: Formula, workspace_bytes: int, falls_back: bool) -> RowLoss:
    run = partial(fallback.cross_entropy, workspace_bytes) if falls_back else rows.cross_entropy
    return partial(run, weight, formula)


def total_weight(target: Tensor, kept: Tensor, weight: Tensor | None) -> Tensor:
    """What PyTorch's mean divides by."""
    if weight is None:
        return widened(kept.sum())  # An integer's reciprocal would have the default dtype.
    # A target out of range is left for the kernel to report.
    return widened(weight[target.clamp(0, weight.shape[0] - 1)].where(kept, 0.0)).sum()


def weighted_sum(outputs: Outputs, factors: Factors) -> tuple[Tensor, Tensor, Tensor]:
    """The reduced loss, and the tokens' squares and predictions."""
    loss = widened(outputs.losses).sum() * factors.loss_factor
    if factors.square_factor is not None:
        loss += widened(outputs.squares).sum() * factors.square_factor
    return loss.float(), outputs.squares, outputs.predictions


def outweigh_logits(head: Head, needs: HeadNeeds) -> bool:
    """Whether the gradients are larger than the logits."""
    tokens, (classes, hidden) = head.input.shape[0], head.linear_weight.shape
    gradient_rows = (tokens if needs.needs_input else 0) + (classes if needs.needs_weight else 0)
    return gradient_rows * hidden > tokens * classes


class _Pass:
    """Cross entropy's loop over one call's tokens, for their outputs and the gradients in `needs`."""

    def __init__(
        self,
        head: Head,
        labels: Labels,
        formula: Formula,
        settings: Settings,
        upstream: Upstream,
        needs: HeadNeeds,
        falls_back: bool = False,
    ) -> None:
        (x, weight, bias), (target, class_weight, kept), pending = head, labels, None
        self._asked, workspace = settings.asked, settings.workspace_bytes
        falls_back = falls_back or lacks_kernels(x)
        check_targets(target, weight.shape[0], formula.ignore_index)
        has_options = bias is not None or any(self._asked) or formula.smoothing or formula.softcap
        tile = None if falls_back or has_options else _epilogue_tile(x, weight)
        plan = partial(plan_loop, weight.shape, x.element_size(), workspace, needs, falls_back, tile)
        if settings.finds_kept and may_wait(target):
            chunks = plan(target.shape[0], gathers=True)
            # Only the GEMM with the epilogue can read on the device how many tokens there are.
            reads_count = chunks.tile and chunks.bounded and not (chunks.copies and needs.needs_input)
            if reads_count and KNOWN.bound is None:
                pending = AsyncCount(is_kept := target != formula.ignore_index)
                kept = kept_first(is_kept)
            else:
                kept = kept_tokens(target, formula.ignore_index)
        tokens = Tokens(target, *upstream)
        tokens = tokens._replace(target=aligned(target)) if kept is None else select(tokens, kept)
        chunks = plan(count := tokens.target.shape[0], gathers=kept is not None)
        self._outputs = empty_outputs(x, count, *self._asked)
        shared = head, with_outputs(tokens, self._outputs), kept, needs, chunks
        self.loop = (
            ChunkLoop(*shared, row_loss(class_weight, formula, workspace, falls_back))
            if chunks.tile is None
            else epilogue.EpilogueLoop(*shared, class_weight, formula, pending)
        )

    def outputs(self) -> Outputs:
        """Of all tokens, once the loop has seen those that are kept."""
        if (kept := self.loop.kept) is None:
            return self._outputs
        whole = empty_outputs(kept, self.loop.head.input.shape[0], *self._asked)
        for field, values, ignored in zip(whole, self._outputs, (0, 0, 0, -1), strict=True):
            if field.numel():
                field.fill_(ignored).index_copy_(0, kept, values[: self.loop.count])
        return whole


def _epilogue_tile(x: Tensor, weight: Tensor) -> Any:
    if x.dtype != torch.bfloat16:  # fp16 lacks the range for the exponentials.
        return None
    if (key := (backends.forced, x.device)) not in _TILES:
        _TILES[key] = gemm_tile(x.device)
    return _TILES[key] if _TILES[key] and _is_aligned(x) and _is_aligned(weight) else None


def _is_aligned(matrix: Tensor) -> bool:
    """Whether TMA can read it."""
    (stride, step), width = matrix.stride(), matrix.shape[1]
    sizes = matrix.data_ptr(), stride * matrix.element_size(), width * matrix.element_size()
    return step == 1 and stride >= width and all(size % VECTOR_BYTES == 0 for size in sizes)


def _gemm_flops(head: Head, *_: object) -> int:
    """Of the GEMM that makes the logits, and of each that makes a gradient."""
    return 2 * head.input.shape[0] * head.linear_weight.numel()


def _reference_outputs(head: Head, labels: Labels, formula: Formula, settings: Settings) -> Outputs:
    logits = functional.linear(*head)
    return reference.outputs_of(logits, labels.target, labels.weight, formula, *settings.asked)


@operator(reference=_reference_outputs, runs_anywhere=True)
def linear_token_losses(head: Head, labels: Labels, formula: Formula, settings: Settings, /) -> Results:
    """Each token's `Outputs`."""
    (forward := _Pass(head, labels, formula, settings, Upstream(), HeadNeeds())).loop.run()
    return (*forward.outputs(),)


linear_token_losses.flops(_gemm_flops)


@linear_token_losses.fake
def _(head: Head, labels: Labels, formula: Formula, settings: Settings) -> Results:
    return (*empty_outputs(head.input, head.input.shape[0], *settings.asked),)


@linear_token_losses.derivative
def _(
    needs: Needs, result: Results, head: Head, labels: Labels, formula: Formula, settings: Settings
) -> Derivative:
    (_, squares, entropies, _), backward = result, _Backward(needs, head, formula, settings)
    absent = [squares] * (not settings.has_squares) + [entropies] * (not settings.has_entropies)
    return Derivative(backward.of_tokens, (*head, *labels), absent)


@operator()
def _linear_token_losses_backward(
    head: Head, labels: Labels, formula: Formula, settings: Settings, upstream: Upstream, needs: HeadNeeds, /
) -> Gradients:
    return _Pass(head, labels, formula, settings, upstream, needs).loop.run()


@_linear_token_losses_backward.fake
def _(
    head: Head, labels: Labels, formula: Formula, settings: Settings, _: Upstream, needs: HeadNeeds
) -> Gradients:
    return empty_gradients(head, needs)


@_linear_token_losses_backward.flops
def _(head: Head, labels: Labels, formula: Formula, settings: Settings, _: Upstream, needs: HeadNeeds) -> int:
    return _gemm_flops(head) * (needs.needs_input + needs.needs_weight)  # As eager's: not the logits again.


def _reference_loss(
    head: Head, labels: Labels, formula: Formula, settings: Settings, factors: Factors, needs: HeadNeeds
) -> Reduced:
    """An export makes no gradients ahead, so those results have no elements."""
    outputs = _reference_outputs(head, labels, formula, settings)
    return *weighted_sum(outputs, factors), *empty_gradients(head, HeadNeeds())


@operator(reference=_reference_loss, runs_anywhere=True)
def linear_cross_entropy(
    head: Head, labels: Labels, formula: Formula, settings: Settings, factors: Factors, needs: HeadNeeds, /
) -> Reduced:
    """The `weighted_sum`, and its gradients in `needs`."""
    forward = _Pass(head, labels, formula, settings, Upstream(*factors), needs)
    gradients = forward.loop.run()
    return *weighted_sum(forward.outputs(), factors), *gradients


@linear_cross_entropy.fake
def _(
    head: Head, labels: Labels, formula: Formula, settings: Settings, _: Factors, needs: HeadNeeds
) -> Reduced:
    losses, squares, __, predictions = empty_outputs(head.input, head.input.shape[0], *settings.asked)
    return losses.new_empty(()), squares, predictions, *empty_gradients(head, needs)


@linear_cross_entropy.flops
def _(head: Head, labels: Labels, formula: Formula, settings: Settings, _: Factors, needs: HeadNeeds) -> int:
    return _gemm_flops(head) * (1 + needs.needs_input + needs.needs_weight)


@linear_cross_entropy.derivative
def _(
    needs: Needs,
    result: Reduced,
    head: Head,
    labels: Labels,
    formula: Formula,
    settings: Settings,
    factors: Factors,
    made: HeadNeeds,
) -> Derivative:
    (_, squares, predictions, *gradients), backward = result, _Backward(needs, head, formula, settings)
    if all(is_made or not need for need, is_made in zip(backward.needs, made, strict=True)):
        backward.ahead = gradients
    return Derivative(backward.of_loss, (*head, *labels, *factors), [squares, predictions, *gradients])


@linear_cross_entropy.eagerly
def _(
    needs: Needs,
    head: Head,
    labels: Labels,
    formula: Formula,
    settings: Settings,
    factors: Factors,
    made: HeadNeeds,
) -> tuple[Any, Derivative]:
    """Until backward, eager code holds the logits. This holds no more."""
    backward = _Backward(needs, head, formula, settings)
    forward = _Pass(head, labels, formula, settings, Upstream(*factors), made)
    # Under checkpointing and offloading, eager code does not even hold the logits.
    is_hooked = saved_tensors_hooks(False) is not None
    is_larger = is_hooked or outweigh_logits(head, made)
    if is_larger and forward.loop.has_one_chunk and not is_hooked:
        forward.loop.start()
        backward.ahead = forward.loop
    elif not is_larger or backward.is_alone():
        backward.ahead = forward.loop.run()
    else:
        del forward
        (forward := _Pass(head, labels, formula, settings, Upstream(*factors), HeadNeeds())).loop.run()
    loss, *others = weighted_sum(forward.outputs(), factors)
    return (loss, *others, None, None, None), Derivative(backward.of_loss, (*head, *labels, *factors), others)


class _Backward:
    """Of one call. Its methods take the incoming gradients, and then the saved tensors."""

    def __init__(self, needs: Needs, head: Head, formula: Formula, settings: Settings) -> None:
        needs_input, needs_weight, needs_bias, *_ = needs
        self.needs, self._options = HeadNeeds(needs_input, needs_weight, needs_bias), (formula, settings)
        self.ahead: Sequence[Tensor] | ChunkLoop | None = None
        """A reduced loss's gradients, or the loop that is to finish them. With neither, it runs again."""
        self._weight = head.linear_weight.shape, head.linear_weight.device
        self._falls_back = lacks_kernels(head.input)  # `use_backend` may have ended by then.

    def is_alone(self) -> bool:
        """For a loss that would hold more than eager: whether no other of its head awaits backward.

        One may hold a weight's gradient, since backward needs that room anyway. While it sums three or more,
        it needs room for two besides, and so the first then gives its own up.
        """
        others = [other for other in _WAITING if other._weight == self._weight]
        _WAITING.add(self)
        if len(others) > 1:
            for other in others:
                other.ahead = None
        return not others

    def of_tokens(self, *tensors: Tensor) -> Sequence[Tensor | None]:
        d_losses, d_squares, d_entropies, _, x, linear_weight, bias, target, weight, kept = tensors
        head, labels = Head(x, linear_weight, bias), Labels(target, weight, kept)
        if needs_reference_backward(upstream := Upstream(d_losses, d_squares, d_entropies)):
            return self._by_reference(head, labels, upstream)
        return self._only_needed(self._again(unwatched(head), labels, upstream))

    def of_loss(self, grad: Tensor, *tensors: Tensor) -> Sequence[Tensor | None]:
        *_, x, linear_weight, bias, target, weight, kept, loss_factor, square_factor = tensors
        head, labels = Head(x, linear_weight, bias), Labels(target, weight, kept)
        # They are handed on once. Autograd adopts a gradient that nobody else holds, and copies others.
        gradients, self.ahead = self.ahead, None
        _WAITING.discard(self)
        if needs_reference_backward([grad]):
            d_squares = None if square_factor is None else grad * square_factor
            return self._by_reference(head, labels, Upstream(grad * loss_factor, d_squares))
        if isinstance(gradients, ChunkLoop):
            gradients.head = unwatched(head)
            gradients = gradients.finish() if runs_directly([grad]) else None
        gradients = gradients or self._again(unwatched(head), labels, Upstream(loss_factor, square_factor))
        needed = self._only_needed(gradients)
        return [each if each is None else scaled(each, grad, self._falls_back) for each in needed]

    def _again(self, head: Head, labels: Labels, upstream: Upstream) -> Gradients:
        if self._falls_back and runs_directly([*head, *labels, *upstream]):
            return _Pass(head, labels, *self._options, upstream, self.needs, falls_back=True).loop.run()
        return _linear_token_losses_backward(head, labels, *self._options, upstream, self.needs)

    def _by_reference(self, head: Head, labels: Labels, upstream: Upstream) -> Sequence[Tensor | None]:
        def losses(x: Tensor, linear_weight: Tensor, bias: Tensor | None) -> Sequence[Tensor]:
            logits = functional.linear(x, linear_weight, bias)
            return reference.token_losses(logits, labels.target, labels.weight, self._options[0])

        grads = (None if grad is None else grad.expand(labels.target.shape) for grad in upstream)
        return spread(pull_back(losses, head, self.needs, *grads), self.needs)

    def _only_needed(self, gradients: Sequence[Tensor]) -> list[Tensor | None]:
        return [gradient if need else None for gradient, need in zip(gradients, self.needs, strict=True)]


def scaled(gradient: Tensor, factor: Tensor, falls_back: bool) -> Tensor:
    """A gradient that was made ahead, times the loss's own."""
    if not runs_directly((gradient, factor)) or not gradient.numel():
        # Multiplied as it is, a half-precision tensor on a GPU would round the factor.
        return (gradient.to(torch.float32) * factor).to(gradient.dtype)
    if gradient.is_cpu and (falls_back or backends.forced != "triton"):
        return gradient if (number := factor.item()) == 1 else gradient.mul_(number)
    (fallback.rescale if falls_back else rows.rescale)(gradient, factor)
    return gradient


def unwatched(head: Head) -> Head:
    """The weight of unread logits has a class that reports any use as a write. Backward only reads it."""
    if not issubclass(cls := type(head.linear_weight), nn.Parameter) or cls is nn.Parameter:
        return head
    with without_subclass_hooks():
        return head._replace(linear_weight=head.linear_weight.detach())


def empty_gradients(head: Head, needs: HeadNeeds) -> Gradients:
    x, weight, _ = head
    return (
        x.new_empty(x.shape if needs.needs_input else 0),
        torch.empty_like(weight) if needs.needs_weight else x.new_empty(0),
        x.new_empty(weight.shape[0] if needs.needs_bias else 0),
    )
