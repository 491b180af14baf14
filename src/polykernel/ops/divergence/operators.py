"""The divergence as a differentiable operator.

Forward makes the student's gradients too, unless they would outweigh what eager code holds, and backward
scales them. The teacher's, if anyone asks, are the student's with the two models swapped.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._context import needs_reference_backward
from .._gradients import pull_back, spread
from .._op import Derivative, Needs, operator
from ..loss.layout import Head, HeadNeeds
from ..loss.linear import empty_gradients, lacks_kernels, scaled, unwatched
from ..loss.loop import widened
from . import reference
from .layout import Mixture, Teacher
from .loop import DivergenceLoop

# The sums of the divergences and of the student's entropies, times the factor; and the student's gradients.
Results = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def sums_of(
    head: Sequence[Any], teacher: Sequence[Any], mask: Any, factor: Tensor, mixture: Mixture
) -> list[Tensor]:
    """By the reference."""
    results = reference.divergences(head, teacher, mask, mixture)
    return [(each.sum() * factor).to(each.dtype) for each in results]


def _reference(
    head: Head, teacher: Teacher, mask: Any, factor: Tensor, mixture: Mixture, _: int, needs: HeadNeeds
) -> Any:
    """An export makes no gradients ahead, so those results have no elements."""
    return *sums_of(head, teacher, mask, factor, mixture), *empty_gradients(head, HeadNeeds())


def _run(
    head: Head,
    teacher: Teacher,
    mask: Tensor | None,
    factor: Tensor,
    mixture: Mixture,
    workspace_bytes: int,
    needs: HeadNeeds,
    /,
) -> Results:
    loop = DivergenceLoop(head, Head(*teacher), mask, factor, mixture, workspace_bytes, needs)
    gradients = loop.run()
    loss, entropy = ((widened(each).sum() * factor).float() for each in (loop.losses, loop.entropies))
    return loss, entropy, *gradients


def _fake(
    head: Head, teacher: Teacher, mask: Any, factor: Tensor, mixture: Mixture, _: int, needs: HeadNeeds
) -> Results:
    return torch.empty_like(factor), torch.empty_like(factor), *empty_gradients(head, needs)


def _flops(
    head: Head,
    teacher: Teacher,
    mask: Any,
    factor: Tensor,
    mixture: Mixture,
    _: int,
    needs: HeadNeeds,
    logits: int = 1,
) -> int:
    gemms = logits + needs.needs_input + needs.needs_weight
    return (
        2 * len(head.input) * (gemms * head.linear_weight.numel() + logits * teacher.teacher_weight.numel())
    )


linear_divergence = operator("linear_divergence", _reference, runs_anywhere=True)(_run)
_again = operator("linear_divergence_backward")(_run)
linear_divergence.fake(_again.fake(_fake))
linear_divergence.flops(_flops)
_again.flops(partial(_flops, logits=0))  # As eager's: not the logits again.


@linear_divergence.derivative
def _(
    needs: Needs,
    result: Results,
    head: Head,
    teacher: Teacher,
    mask: Tensor | None,
    factor: Tensor,
    mixture: Mixture,
    workspace_bytes: int,
    made: HeadNeeds,
) -> Derivative:
    (_, entropy, *gradients), own = result, HeadNeeds(*needs[:3])
    ahead = [gradients] if all(is_made or not need for need, is_made in zip(own, made, strict=True)) else []
    backward = partial(_backward, needs[:6], mixture, workspace_bytes, ahead, lacks_kernels(head.input))
    return Derivative(backward, (*head, *teacher, mask, factor), [entropy, *gradients])


def _backward(
    needs: Needs,
    mixture: Mixture,
    workspace: int,
    ahead: list[Any],
    falls_back: bool,
    grad: Tensor,
    *rest: Any,
) -> Sequence[Tensor | None]:
    """What is `ahead` is handed on once, since autograd adopts only a gradient that nobody else holds."""
    (*tensors, mask, factor), made = rest[-8:], ahead.pop() if ahead else None
    if needs_reference_backward([grad]):
        loss = partial(_loss, mask, factor, mixture)
        return spread(pull_back(loss, tensors, needs, grad), needs)
    head, teacher = unwatched(Head(*tensors[:3])), unwatched(Head(*tensors[3:]))

    def again(first: Head, second: Head, mixture: Mixture, needs: Needs) -> Sequence[Any]:
        waits = first.input.dtype == torch.float16  # For the loss scale.
        args = first, Teacher(*second), mask, factor * grad if waits else factor, mixture, workspace
        found: Any = _again(*args, HeadNeeds(*needs))[2:] if any(needs) else [None] * 3
        return found if waits or not any(needs) else [scaled(each, grad, falls_back) for each in found]

    own = (
        [scaled(each, grad, falls_back) for each in made]
        if made
        else again(head, teacher, mixture, needs[:3])
    )
    gradients = *own, *again(teacher, head, mixture.swapped(), needs[3:])
    return [each if need else None for each, need in zip(gradients, needs, strict=True)]


def _loss(mask: Tensor | None, factor: Tensor, mixture: Mixture, *tensors: Any) -> Tensor:
    return sums_of(tensors[:3], tensors[3:], mask, factor, mixture)[0]
