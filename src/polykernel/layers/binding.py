"""Giving one instance a forward of its own.

It is a plain bound method: deepcopy rebinds those, and for any other callable torch.compile would guard on
the object's identity and compile every layer anew.
"""

from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from .record import ATTRIBUTE, Record, record_of
from .state import GETTER, store_forward_by_name

# Accelerate puts a wrapper in `forward`, which calls whatever is in this attribute.
_WRAPPED_SLOT = "_old_forward"
_REPLICATE = "_replicate_for_data_parallel"
# With these, transformers resets the forward of every layer that Hugging Face's `kernels` has marked. For a
# model from `from_pretrained` it does so on each switch between training and evaluation.
_RESETTERS = ("set_use_kernels", "reset_kernels")


def free_slot(module: nn.Module) -> str | None:
    """The attribute through which the class's forward is reached, or None if other code has taken it over."""
    attributes = vars(module)
    slot = _WRAPPED_SLOT if _WRAPPED_SLOT in attributes and "forward" in attributes else "forward"
    current = attributes.get(slot)
    is_free = current is None or current == MethodType(type(module).forward, module) or _is_ours(module, slot)
    return slot if is_free else None


def install(record: Record) -> None:
    attributes = vars(record.module)
    attributes[ATTRIBUTE] = record
    if record.function is not None and (slot := free_slot(record.module)):
        attributes[slot] = MethodType(record.function, record.module)
        attributes[_REPLICATE] = partial(_replicate, record.module)
        store_forward_by_name(record.module)


def guard_against_resets(module: nn.Module) -> None:
    for name in _RESETTERS:
        if hasattr(type(module), name):
            vars(module).setdefault(name, partial(_call_keeping_forwards, module, name))


def uninstall(module: nn.Module) -> None:
    attributes = vars(module)
    if _is_ours(module, "forward"):
        del attributes["forward"]
    if _is_ours(module, _WRAPPED_SLOT):
        attributes[_WRAPPED_SLOT] = MethodType(type(module).forward, module)
    for name in (ATTRIBUTE, _REPLICATE, GETTER):
        attributes.pop(name, None)
    for name in _RESETTERS:
        if getattr(attributes.get(name), "func", None) is _call_keeping_forwards:
            del attributes[name]


def _call_keeping_forwards(model: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    replaced = [
        vars(module) for module in model.modules() if (record := record_of(module)) and record.function
    ]
    kept = [
        (each, slot, each[slot]) for each in replaced for slot in ("forward", _WRAPPED_SLOT) if slot in each
    ]
    try:
        return getattr(type(model), name)(model, *args, **kwargs)
    finally:
        for attributes, slot, forward in kept:
            attributes[slot] = forward


def _replicate(module: nn.Module) -> nn.Module:
    """nn.DataParallel's shallow copy, whose forward would still be bound to the original and its weights."""
    replica: nn.Module = getattr(type(module), _REPLICATE)(module)
    vars(replica).pop(GETTER, None)
    if (record := record_of(module)) and _is_ours(module, "forward"):
        del vars(replica)["forward"]
        install(replace(record, module=replica))
    return replica


def _is_ours(module: nn.Module, slot: str) -> bool:
    record, current = record_of(module), vars(module).get(slot)
    return record is not None and getattr(current, "__func__", False) is record.function
