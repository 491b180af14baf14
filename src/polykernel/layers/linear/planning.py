"""Which layers with adapters or quantised weights get our forward, also if PEFT adds them later."""

import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

from torch import nn
from torch.compiler import is_compiling

from ..binding import can_wrap, free_slot, install, why_no_slot
from ..forwards import forward_function
from ..mapping import Request
from ..mode import KernelizeFallback
from ..record import Outcome, Record, record_of
from ..rewrite import Wrapper
from . import fp8_planning
from .bitsandbytes import is_4bit
from .calls import fused, keeps_inputs
from .groups import KIND
from .peft import is_lora

_PLANNED: WeakSet[nn.Module] = WeakSet()  # One that has been restored since is not new.
_FUSED = {kept: Wrapper(partial(fused, input_is_kept=kept), is_inside=False) for kept in (False, True)}


def plan_linears(
    plans: Mapping[nn.Module, Record], requests: Mapping[nn.Module, Request], heads: Collection[nn.Module]
) -> None:
    parents = _parents(plans)
    in_fp8 = fp8_planning.outcomes_of(plans, heads) if any(each.fp8 for each in requests.values()) else {}
    for layer, plan in plans.items():
        outcome = in_fp8.get(layer) if requests[layer].fp8 else None
        if plan.recipe is None and (_is_wanted(layer, parents) or outcome == fp8_planning.ENTRY):
            _plan(layer, plan, requests[layer].why_not_built_in(KIND), parents, outcome)
        elif outcome is not None and not outcome.replaced:
            plan.add(outcome)


def _parents(modules: Any) -> dict[nn.Module, list[nn.Module]]:
    parents: dict[nn.Module, list[nn.Module]] = {module: [] for module in modules}
    for parent in parents:
        for child in parent.children():
            parents[child].append(parent)
    return parents


def _is_wanted(layer: nn.Module, parents: Mapping[nn.Module, list[nn.Module]]) -> bool:
    """A base layer's work is counted in its adapter's entry."""
    return (is_lora(layer) or is_4bit(layer)) and not any(map(is_lora, parents[layer]))


def _plan(
    layer: nn.Module,
    plan: Record,
    refusal: str | None,
    parents: Mapping[nn.Module, list[nn.Module]],
    in_fp8: Outcome | None = None,
) -> None:
    _PLANNED.add(layer)
    is_free = not refusal and free_slot(layer) is not None
    for outcome in filter(None, (Outcome(KIND, True) if _is_wanted(layer, parents) else None, in_fp8)):
        plan.add(outcome if is_free else Outcome(outcome.kind, False, refusal or why_no_slot(layer)))
    if is_free:
        plan.recipe = (_FUSED[bool(parents[layer]) and all(map(keeps_inputs, parents[layer]))],)


def plan_adoption(plans: Mapping[nn.Module, Record], requests: Mapping[nn.Module, Request]) -> None:
    """PEFT leaves its configs on the model that it is given, which is the outermost of transformers'."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    inner: set[nn.Module] = set()
    for model, plan in plans.items():  # Parents come first.
        if isinstance(model, base) and model not in inner:
            inner.update(model.modules())
            has_kernels = any(plans[each].recipe for each in model.modules())
            if has_kernels and can_wrap(model, plan) and _is_served(requests[model]):
                plan.wrap(_ADOPT)


def adopting(forward: Callable[..., Any]) -> Callable[..., Any]:
    def adopt_first(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and (configs := self.__dict__.get("peft_config")):
            adopt_if_changed(self, [id(configs), *map(id, configs.values())])
        return forward(self, *args, **kwargs)

    return adopt_first


def adopt_if_changed(model: nn.Module, sign: list[int]) -> None:
    """Give our forward to the LoRA layers that are new, unless the `sign` is as it was."""
    record = model.__dict__["_polykernel"]
    if sign == record.adopted:
        return
    record.adopted, request = sign, record.request
    if not _is_served(request):
        return
    parents = _parents(model.modules())
    for layer in parents:
        if (
            record_of(layer) is None
            and layer not in _PLANNED
            and is_lora(layer)
            and _is_wanted(layer, parents)
        ):
            _plan(layer, plan := Record([], [], request=request), None, parents)
            plan.function = forward_function(type(layer).forward, plan.recipe) if plan.recipe else None
            install(layer, plan)


def _is_served(request: Request) -> bool:
    """Asked of a copy, since the model may never have such a layer."""
    trial = replace(request, fallback=KernelizeFallback.ALL, choices=dict(request.choices))
    return trial.why_not_built_in(KIND) is None


_ADOPT = Wrapper(adopting, is_inside=False)
