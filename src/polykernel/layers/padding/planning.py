"""Which modules decide about the pads, and which are the layers that drop them."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import nn

from ..._compat.modules import forward_of
from ..binding import can_wrap, free_slot, why_no_slot
from ..mapping import Request
from ..record import Outcome, Record
from ..rewrite import Wrapper
from ..rewrite.attention import AttentionCall, MaskFunction
from ..rewrite.recurrence import RecurrenceCall
from .decision import KIND
from .layer import without_padding
from .model import deciding, deciding_if_unread

_NO_INTERFACE = "its masks or its attention do not go through transformers' interfaces"
_WHEN = {
    None: "in calls with labels, until their logits are read",
    True: "its outputs are zero at the masked positions",
}
_DROP = Wrapper(without_padding, is_inside=True)
_DECIDE = Wrapper(deciding, is_inside=False)
_DECIDE_IF_UNREAD = Wrapper(deciding_if_unread, is_inside=False)
_DECIDE_AND_ZERO = Wrapper(partial(deciding, zeroes_when_compiled=True), is_inside=False)


def plan_padding(plans: Mapping[nn.Module, Record], requests: Mapping[nn.Module, Request]) -> None:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    inner: set[nn.Module] = set()
    for model, plan in plans.items():  # Parents come first.
        request = requests[model]
        names = inspect.signature(forward_of(type(model))).parameters if isinstance(model, base) else ()
        if (
            request.unpad is False
            or "attention_mask" not in names
            or not (request.unpad or "labels" in names)
        ):
            continue
        if model in inner and not request.unpad:  # The model around it has the labels.
            continue
        if not can_wrap(model, plan):
            reason = "its forward is mapped or cannot be wrapped" if free_slot(model) else why_no_slot(model)
            plan.add(Outcome(KIND, False, reason))
            continue
        layers = [layer for layer in _layers_in(model, plans) if can_wrap(layer, plans[layer])]
        if refusal := request.why_not_built_in(KIND):
            outcome = Outcome(KIND, False, refusal)
        elif layers and _has_fusion(model, plans, MaskFunction):
            outcome = Outcome(KIND, True, _WHEN[request.unpad])
        else:
            outcome = Outcome(KIND, False, _NO_INTERFACE)
        plan.add(outcome)
        for layer in layers if outcome.replaced else ():
            plans[layer].wrap(_DROP)
        if outcome.replaced or request.unpad:
            plan.wrap(_DECIDE_AND_ZERO if request.unpad and model not in inner else _DECIDE)
            inner.update(model.modules())
        decoder = getattr(model, "base_model", model)
        is_inside = decoder is not model and isinstance(decoder, base) and decoder in plans
        if outcome.replaced and not request.unpad and is_inside and can_wrap(decoder, plans[decoder]):
            plans[decoder].wrap(_DECIDE_IF_UNREAD)


def _layers_in(module: nn.Module, plans: Mapping[nn.Module, Record]) -> Iterator[nn.Module]:
    """The members of the outermost lists that have attention or a recurrence inside."""
    for child in module.children():
        if not isinstance(module, nn.ModuleList) or isinstance(child, nn.ModuleList):
            yield from _layers_in(child, plans)
        elif _has_fusion(child, plans, AttentionCall | RecurrenceCall):
            yield child


def _has_fusion(module: nn.Module, plans: Mapping[nn.Module, Record], rule: Any) -> bool:
    recipes = (plans[each].recipe for each in module.modules())
    return any(isinstance(each, rule) for recipe in recipes if isinstance(recipe, tuple) for each in recipe)
