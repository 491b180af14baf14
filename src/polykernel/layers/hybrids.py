"""Which modules of a hybrid model must know of a row's documents."""

from collections.abc import Mapping
from functools import cache, partial

from torch import nn

from .binding import can_wrap
from .record import Record
from .recurrent import CONV, LINEAR_ATTENTION, calls_a_recurrence, has_other_recurrences
from .recurrent.documents import with_documents
from .recurrent.mixers import keeping_apart
from .rewrite import Wrapper

_KINDS = CONV, LINEAR_ATTENTION
_LAYER = Wrapper(with_documents, is_inside=True)


def plan_hybrids(plans: Mapping[nn.Module, Record]) -> None:
    """It comes after the plan for CUDA graphs, so that they see the bounds among a layer's arguments."""
    found = {module: [x for x in plan.outcomes if x.kind in _KINDS] for module, plan in plans.items()}
    if not any(each.replaced for outcomes in found.values() for each in outcomes):
        return
    mixers = set()
    for module, outcomes in found.items():
        forward = type(module).forward
        if (outcomes or calls_a_recurrence(forward)) and can_wrap(module, plans[module]):
            is_ours = (
                outcomes and all(each.replaced for each in outcomes) and not has_other_recurrences(forward)
            )
            plans[module].wrap(_mixer(frozenset(each.kind for each in outcomes) if is_ours else None))
            mixers.add(module)
    lists = (each for each in plans if isinstance(each, nn.ModuleList))
    for layer in {layer for layers in lists for layer in layers if layer is not None}:
        if not mixers.isdisjoint(layer.modules()) and can_wrap(layer, plans[layer]):
            plans[layer].wrap(_LAYER)


@cache  # Equal layers share a forward.
def _mixer(kinds: frozenset[str] | None) -> Wrapper:
    return Wrapper(partial(keeping_apart, kinds=kinds), is_inside=True)
