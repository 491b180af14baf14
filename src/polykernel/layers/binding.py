"""Giving one instance a forward of its own, and each copy of it too.

It is a plain bound method: for any other callable torch.compile would guard on the object's identity and
compile every layer anew.
"""

import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from types import MethodType
from typing import Any

from torch import nn

from .._compat.modules import ACCELERATE_FORWARD, REPLICATE, forward_of
from .decorators import wrapper_chain
from .forwards import forward_function
from .handle import Handle, bound_to, make_strong, module_of
from .record import ATTRIBUTE, Record, record_of
from .stored import FORMAT, Stored, unpickle

_SLOTS = ("forward", ACCELERATE_FORWARD)
_REDUCE = "__reduce_ex__"
GENERATION = "transformers.generation.utils"
# With these, transformers resets the forward of every layer that Hugging Face's `kernels` has marked. For a
# model from `from_pretrained` it does so on each switch between training and evaluation.
_RESETTERS = ("set_use_kernels", "reset_kernels")


def free_slot(module: nn.Module) -> str | None:
    """The attribute through which the class's forward is reached, or None if `why_no_slot` has a reason."""
    if _copies_itself(module):
        return None
    attributes = vars(module)
    slot = ACCELERATE_FORWARD if all(name in attributes for name in _SLOTS) else "forward"
    current = attributes.get(slot)
    is_free = (
        current is None or current == MethodType(forward_of(type(module)), module) or is_ours(module, slot)
    )
    return slot if is_free else None


def can_wrap(module: nn.Module, plan: Record) -> bool:
    try:
        wrapper_chain(forward_of(type(module)))
    except LookupError:
        return False
    return free_slot(module) is not None and isinstance(plan.recipe or (), tuple)


def why_no_slot(module: nn.Module) -> str:
    if _copies_itself(module):
        return "its class has __copy__, __slots__ or __del__, so a copy could not get a forward of its own"
    return "the instance has a forward of its own, which would be lost"


def _copies_itself(module: nn.Module) -> bool:
    return any(getattr(type(module), name, None) for name in ("__copy__", "__slots__", "__del__"))


def install(module: nn.Module, record: Record) -> None:
    vars(module)[ATTRIBUTE] = record
    _bind(module, [slot] if (slot := free_slot(module)) else [])


def _bind(module: nn.Module, slots: Collection[str]) -> None:
    """Put its record's function into `slots`, with the methods that keep it in copies and through resets."""
    if (record := record_of(module)) is None or _copies_itself(module):
        return
    attributes, handle = vars(module), Handle(module, record.function)
    if record.function is not None:
        attributes.update(dict.fromkeys(slots, MethodType(record.function, handle)))
    for name in _RESETTERS:
        if hasattr(type(module), name):
            attributes.setdefault(name, partial(KeepForwards(), handle, name))
    if record.function is not None and hasattr(type(module), "get_output_embeddings"):
        attributes.setdefault("train", partial(_train, handle))
    generate = getattr(type(module), "generate", None)
    if record.function is not None and getattr(generate, "__module__", None) == GENERATION:
        vars(method := partial(_generate, handle)).update(
            __doc__=generate.__doc__, __signature__=_signature_of(generate)
        )
        attributes.setdefault("generate", method)
    attributes[_REDUCE] = partial(_reduce, handle)
    if REPLICATE:
        attributes[REPLICATE] = partial(replicate, handle)


def uninstall(module: nn.Module) -> None:
    attributes = vars(module)
    handle = bound_to(attributes.get(_REDUCE))
    if is_ours(module, "forward"):
        del attributes["forward"]
    if is_ours(module, ACCELERATE_FORWARD):
        attributes[ACCELERATE_FORWARD] = MethodType(forward_of(type(module)), module)
    for name in (ATTRIBUTE, *_added_methods(attributes)):
        attributes.pop(name, None)
    if handle is not None:  # Somebody's wrapper may hold on to the forward.
        make_strong(handle)


def follow_fsdp(module: nn.Module) -> None:
    """FSDP gives a layer a subclass, around whose forward transformers puts its checkpointing once more."""
    if (record := record_of(module)) is None or not isinstance(record.recipe, tuple):
        return
    forward, original = forward_of(type(module)), getattr(record.function, "__wrapped__", None)
    if is_ours(module, "forward") and getattr(forward, "__wrapped__", None) is original:
        with suppress(LookupError):
            function = forward_function(forward, record.recipe)
            uninstall(module)
            record.function = function
            install(module, record)


def is_ours(module: nn.Module, slot: str) -> bool:
    record, current = record_of(module), vars(module).get(slot)
    return record is not None and type(current) is MethodType and current.__func__ is record.function


def _added_methods(attributes: dict[str, Any]) -> list[str]:
    ours = (KeepForwards(), replicate, _reduce, _train, _generate)
    return [name for name, value in attributes.items() if type(value) is partial and value.func in ours]


@dataclass(frozen=True)
class KeepForwards(Stored):
    """Calls a resetter. Format 1 may leave it on a module with no record, and so it can be stored."""

    def __call__(self, receiver: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        model = module_of(receiver)
        replaced = [vars(each) for each in model.modules() if (record := record_of(each)) and record.function]
        kept = [(each, slot, each[slot]) for each in replaced for slot in _SLOTS if slot in each]
        try:
            return getattr(type(model), name)(model, *args, **kwargs)
        finally:
            for attributes, slot, forward in kept:
                attributes[slot] = forward


def _bound(receiver: Any) -> Any:
    """In `kernelize(Model()).train()` the module goes before the call, and its successor is unbound."""
    module = module_of(receiver)
    if _REDUCE not in vars(module) and (record := record_of(module)) is not None:
        install(module, record)
    return module


def _train(receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A trainer sets the mode before its first call, and after whatever it does to the model's forward."""
    module = _bound(receiver)
    if "forward" in vars(module) and not is_ours(module, "forward"):
        from .trainers.chunked_head import follow_wrappers

        follow_wrappers(module)
    return type(module).train(module, *args, **kwargs)


def _generate(receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
    from .decode import generate

    return generate(_bound(receiver), args, kwargs)


@cache
def _signature_of(method: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(partial(method, None))


def rebind(module: nn.Module) -> None:
    """Give it its forward again, if the class's own has taken that place."""
    if (slot := free_slot(module)) == "forward" and not is_ours(module, slot):
        record = vars(module)[ATTRIBUTE]
        uninstall(module)
        install(module, record)


def replicate(receiver: Any) -> nn.Module:
    """nn.DataParallel's shallow copy, whose forward would still be bound to the original and its weights."""
    module = module_of(receiver)
    replica: nn.Module = getattr(type(module), REPLICATE)(module)
    for name in _added_methods(vars(replica)):
        del vars(replica)[name]
    _bind(replica, ["forward"] if is_ours(module, "forward") else [])
    return replica


def _reduce(receiver: Any, protocol: int) -> Any:
    """For `copy` and the picklers, whose new instance must not get methods that are bound to this one."""
    module = module_of(receiver)
    attributes = vars(module)
    slots = [name for name in attributes if is_ours(module, name)]
    omitted = {*slots, *_added_methods(attributes)}
    # The class may put these anywhere in its state, so it gets an instance that has none of our methods.
    plain = object.__new__(type(module))
    vars(plain).update({name: value for name, value in attributes.items() if name not in omitted})
    if (record := record_of(module)) is not None:
        vars(plain)[ATTRIBUTE] = replace(record)  # With counts of its own.
    reduced = getattr(type(module), _REDUCE)(plain, protocol)
    # A marked function is stored by name.
    if isinstance(reduced, str) or len(reduced) < 3 or reduced[2] is None:
        return reduced
    return _MAKER, (*reduced[:2], slots), *reduced[2:]


class _Maker:
    """`copy` calls it, and so shares the decisions. A pickler stores it, and it is loaded as a `Loader`."""

    def __call__(self, make: Callable[..., nn.Module], args: Any, slots: Collection[str]) -> nn.Module:
        module = new_module(make, args, slots)
        after_state(module, partial(_bind, module, slots))
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle, (FORMAT, "Loader")


_MAKER = _Maker()


def new_module(make: Callable[..., nn.Module], args: Any, slots: Collection[str]) -> nn.Module:
    module = make(*args)
    if ACCELERATE_FORWARD in slots:
        vars(module)[ACCELERATE_FORWARD] = MethodType(forward_of(type(module)), module)
    return module


def after_state(module: nn.Module, action: Callable[[], None]) -> None:
    """Run `action` once pickle or `copy` has given the new module its state."""

    def set_state(state: Any) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        action()

    vars(module)["__setstate__"] = set_state
