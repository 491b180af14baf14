"""The divergence of two models' logits that have not been computed."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..._compat.subclasses import without_autocast, without_subclass_hooks
from .deferred import DeferredLogits
from .steps import first_other_node


def fused_divergence(student: Any, teacher: Any, **options: Any) -> Tensor | None:
    """`ops.linear_divergence` of their heads, or None. Nobody may ask for the logits' gradient afterwards."""
    if not (_is_plain(student) and _is_plain(teacher)) or student.device != teacher.device:
        return None
    calls = student.call, teacher.call
    with ExitStack() as stack, without_autocast():
        for watch in filter(None, [call.stop_watch() for call in calls]):  # Both, before either weight's use.
            stack.callback(watch.start)
        (x, weight, bias, scale, cap), (*taught, teacher_bias, teacher_scale, teacher_cap) = (
            _head_of(logits, stack) for logits in (student, teacher)
        )
        options |= {"linear_bias": bias, "logit_scale": scale, "softcap": cap, "teacher_bias": teacher_bias}
        options |= {"teacher_logit_scale": teacher_scale, "teacher_softcap": teacher_cap}
        loss: Tensor = ops.linear_divergence(x, weight, *taught, **options)
    for call in calls:
        call.note_loss()
    return loss


def _is_plain(logits: Tensor) -> bool:
    if type(logits) is not DeferredLogits or (operands := logits.call.operands) is None:
        return False
    with without_subclass_hooks():  # Or asking for their node would count as a read.
        only_steps = not logits.requires_grad or hasattr(first_other_node(logits), "is_deferred_head")
    return only_steps and operands.mesh is None and operands.term is None and logits.step.bias is None


def _head_of(logits: Any, stack: ExitStack) -> tuple[Any, ...]:
    step, tensors = logits.step, stack.enter_context(logits.call.operands.for_loss())
    # What was detached, or made under no_grad, must stay out of the graph.
    is_recorded = torch.is_grad_enabled() and logits.requires_grad
    x, weight, bias = (each if is_recorded or each is None else each.detach() for each in tensors)
    return step.rows_of(x), weight, bias, step.inner * (step.outer or 1.0), step.outer
