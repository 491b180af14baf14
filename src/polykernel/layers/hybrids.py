"""Which modules of a hybrid model must know of a row's documents."""

import ast
import inspect
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from torch import nn

from .._compat.modules import forward_of
from .attention import is_mask_function
from .binding import can_wrap
from .mapping import Request
from .record import Outcome, Record
from .recurrent import CONV, LINEAR_ATTENTION, Decoder, calls_a_recurrence, has_other_recurrences
from .recurrent.decoders import announcing, naming_documents, with_announced
from .recurrent.documents import with_documents
from .recurrent.mixers import keeping_apart
from .recurrent.recognition import is_transformers
from .recurrent.survey import has_attention, written_out_mixers
from .rewrite import Wrapper
from .rewrite.attention import MaskFunction
from .rewrite.lift import graph_of
from .stack.planning import layers_of

_KINDS = CONV, LINEAR_ATTENTION
_WRITTEN_OUT = Outcome(LINEAR_ATTENTION, False, "there is no kernel for a recurrence that is written out")
_LAYER = Wrapper(with_documents, is_inside=True)
_NAMING = Wrapper(naming_documents, is_inside=True)
_ANNOUNCED = Wrapper(with_announced, is_inside=False)
_ANNOUNCED_LAYER = Wrapper(partial(with_documents, hands_on=False), is_inside=True)


def plan_hybrids(plans: Mapping[nn.Module, Record], requests: Mapping[nn.Module, Request]) -> None:
    """It comes after the plan for CUDA graphs, so that they see the bounds among a layer's arguments."""
    found = {module: [x for x in plan.outcomes if x.kind in _KINDS] for module, plan in plans.items()}
    named = {module for module in plans if found[module] or calls_a_recurrence(forward_of(type(module)))}
    mixers = {*named} if any(each.replaced for module in named for each in found[module]) else set()
    announced: set[nn.Module] = set()
    for decoder in filter(_is_decoder, plans):
        layers = layers_of(decoder)
        inside = {each for layer in layers for each in written_out_mixers(layer)}
        inside |= named.intersection(each for layer in layers for each in layer.modules())
        if not inside or requests[decoder].why_not_built_in(CONV) or not can_wrap(decoder, plans[decoder]):
            continue
        if (known := _with_recurrent_mask(plans[decoder])) is not None:
            if not known.has_plain_masks and "position_ids" in _names_in(decoder):
                plans[decoder].wrap(_NAMING)
        elif not (attends := has_attention(decoder)) or _masks_by_positions(forward_of(type(decoder))):
            announced.update(layers)
            for model in plans:
                is_round = _names_in(model) and decoder in (model, getattr(model, "base_model", None))
                if is_round and can_wrap(model, plans[model]):
                    plans[model].wrap(_announcing(attends))
        else:
            continue
        mixers |= inside
    mixers = {module for module in mixers if can_wrap(module, plans[module])}
    for module in mixers:
        outcomes, forward = found[module], forward_of(type(module))
        is_ours = outcomes and all(each.replaced for each in outcomes) and not has_other_recurrences(forward)
        kinds = frozenset(each.kind for each in outcomes) if is_ours else None
        plans[module].wrap(_mixer(kinds, module in named))
        if module not in named:
            plans[module].add(_WRITTEN_OUT)
    lists = (each for each in plans if mixers and isinstance(each, nn.ModuleList))
    for layer in {layer for layers in lists for layer in layers if layer is not None}:
        if not mixers.isdisjoint(layer.modules()) and can_wrap(layer, plans[layer]):
            for wrapper in (_ANNOUNCED_LAYER, _ANNOUNCED) if layer in announced else (_LAYER,):
                plans[layer].wrap(wrapper)


def _is_decoder(module: nn.Module) -> bool:
    return "use_cache" in _names_in(module) and hasattr(module, "config")


def _names_in(module: nn.Module) -> tuple[str, ...]:
    """The variables of its forward, if that is transformers' own."""
    function = inspect.unwrap(forward_of(type(module)))
    return function.__code__.co_varnames if is_transformers(function) else ()


def _with_recurrent_mask(plan: Record) -> Decoder | None:
    masks = (
        (each for each in plan.recipe if isinstance(each, MaskFunction))
        if isinstance(plan.recipe, tuple)
        else ()
    )
    return next((each.for_recurrences[1] for each in masks if each.for_recurrences), None)


def _masks_by_positions(forward: Any) -> bool:
    """Whether its attention keeps documents apart, without which the recurrences must not."""
    try:
        nodes = ast.walk(graph_of(forward).source.tree)
    except LookupError:
        return False
    names = inspect.unwrap(forward).__globals__
    calls = [x for x in nodes if isinstance(x, ast.Call) and is_mask_function(names.get(ast.unparse(x.func)))]
    return bool(calls) and all("position_ids=position_ids" in map(ast.unparse, x.keywords) for x in calls)


@cache  # Equal layers share a forward.
def _mixer(kinds: frozenset[str] | None, is_named: bool) -> Wrapper:
    return Wrapper(partial(keeping_apart, kinds=kinds, is_named=is_named), is_inside=True)


@cache
def _announcing(attends: bool) -> Wrapper:
    return Wrapper(partial(announcing, decoder=Decoder(False, attends, attends)), is_inside=True)
