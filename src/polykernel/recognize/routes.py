"""Routes from a class or a function to what its code depends on, and descriptions of what is found there."""

import hashlib
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from functools import lru_cache, partial
from keyword import iskeyword
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.nn.utils import parametrize

Step = tuple[str, Any]
Route = tuple[Step, ...]
# An expression of an {owner}, a {key} and `module`; the first two; and the value that it had.
Lookup = tuple[str, Any, Any, Any]
Guard = Callable[[Any], bool | None]

# Where routes start, besides ("setting", path) for a callable that is set on the module.
CLASS: Route = (("class", None),)
FUNCTION: Route = (("function", None),)
TENSOR: Route = (("tensor", None),)
BINDINGS: Route = (("bindings", None),)  # What torch.nn.functional hands its work to.

_READ_ONLY = {"__func__", "fget", "func", "args", "keywords"}
TORCH_LAYERS = ("torch.nn.modules.activation", "torch.nn.modules.normalization")
_PRIMITIVES = ("torch", "torch.nn", torch.Tensor.backward.__module__)
_GUARD = """
def make(verdict{parameters}):
    def guard(module):
        try:
            if {test}:
                return verdict
        except (AttributeError, KeyError, ValueError):  # Something has been deleted.
            pass
    return guard
"""
# Equal layers share one, which then stays in the processor's cache from layer to layer.
_GUARDS: WeakValueDictionary[object, Guard] = WeakValueDictionary()


class Unset(Enum):
    MISSING = "missing"
    OBJECT = "object"  # Something that is looked into, such as a config.


MISSING, OBJECT = Unset.MISSING, Unset.OBJECT


def is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(is_constant(item) for item in value)
    return value is None or isinstance(value, (bool, int, float, str, torch.dtype))


def is_primitive(function: FunctionType) -> bool:
    """Whether it is one of torch's functions, which the tracer sees as a whole."""
    # Not `__module__`, which a wrapper copies from the function that it wraps.
    name = function.__globals__.get("__name__", "")
    return name not in TORCH_LAYERS and ".".join(name.split(".")[:2]) in _PRIMITIVES


def follow(owner: Any, step: Step, lookups: dict[tuple[int, Any], Lookup]) -> Any:
    """Take one step. It leads to the same value for as long as all that it adds to `lookups` does."""
    kind, key = step

    def look(expression: str, place: object, value: Any) -> Any:
        lookups[id(place), step] = expression, place, key, value
        return value

    def look_in(table: Mapping[Any, Any]) -> Any:
        if type(table) not in (dict, MappingProxyType):
            return look("{owner}.get({key}, MISSING)", table, table.get(key, MISSING))
        if key in table:
            return look("{owner}[{key}]", table, table[key])
        look("({key} in {owner})", table, False)
        return MISSING

    if kind == "global":
        value = look_in(owner.__globals__)
        return look_in(owner.__builtins__) if value is MISSING else value
    if kind in ("member", "tensor member"):  # Of a class, with no descriptor applied.
        bases = [base for base in owner.__mro__ if base not in nn.Module.__mro__]
        if kind == "tensor member":  # A parametrization takes the tensor's place, and is read on each call.
            bases = [base for base in bases if base.__module__ != parametrize.__name__]
        value = next((vars(base)[key] for base in (*bases, nn.Module) if key in vars(base)), MISSING)
        if value is not MISSING and getattr(owner, key, MISSING) is value:
            return follow(owner, ("attribute", key), lookups)
        values = (look_in(vars(base)) for base in bases)
        return next((each for each in values if each is not MISSING), value)
    if kind == "base":
        return owner.__mro__[key]
    if kind == "cell":
        cell = owner.__closure__[key]
        return follow(cell, ("attribute", "cell_contents"), lookups)
    if kind == "item" and isinstance(owner, tuple):
        return owner[key]
    if kind == "item" and isinstance(owner, dict):
        # As it is stored: transformers' table of activations makes a module on each lookup.
        return look("dict.get({owner}, {key}, MISSING)", owner, dict.get(owner, key, MISSING))
    if kind == "item":
        return look_in(owner)
    if kind == "length":
        return look("len({owner})", owner, len(owner))
    value = getattr(owner, key, MISSING)
    if key in _READ_ONLY and isinstance(owner, (partial, property, staticmethod, MethodType)):
        return value
    is_plain = value is not MISSING and key.isidentifier() and not iskeyword(key)
    return look(f"{{owner}}.{key}" if is_plain else "getattr({owner}, {key}, MISSING)", owner, value)


def guard_of(lookups: Collection[Lookup], verdict: bool = True) -> Guard:
    """For a module, it gives `verdict` if each lookup finds the same object again, and otherwise None."""
    expressions = tuple(lookup[0] for lookup in lookups)
    parts = verdict, *(part for lookup in lookups for part in lookup[1:])
    key = expressions, *map(id, parts)
    return _GUARDS.get(key) or _GUARDS.setdefault(key, _guard_maker(expressions)(*parts))


@lru_cache(maxsize=256)
def _guard_maker(expressions: tuple[str, ...]) -> Callable[..., Guard]:
    """One expression, which takes a third of the time of a loop. It runs for each layer and token."""
    parameters = "".join(f", owner{index}, key{index}, value{index}" for index in range(len(expressions)))
    tests = [
        f"{expression.format(owner=f'owner{index}', key=f'key{index}')} is value{index}"
        for index, expression in enumerate(expressions)
    ]
    scope: dict[str, Any] = {"MISSING": MISSING, "__name__": __name__}
    exec(_GUARD.format(parameters=parameters, test=" and ".join(tests) or True), scope)
    return scope["make"]  # type: ignore[no-any-return]


def describe(value: Any) -> str:
    """Equal for values that act alike, provided that all that is reached through them does."""
    kind = type(value).__qualname__
    if is_constant(value) or isinstance(value, (Unset, torch.memory_format, torch.layout)):
        return f"{kind} {value!r}"
    if isinstance(value, CodeType):
        return _digest(value)
    if isinstance(value, FunctionType):
        return f"{value.__globals__['__name__']}.{value.__qualname__}" if is_primitive(value) else kind
    if isinstance(value, tuple):
        return f"{kind} {len(value)}"
    if isinstance(value, ModuleType):
        return f"module {value.__name__}"
    if isinstance(value, Mapping):
        return kind
    package = getattr(value, "__module__", "")
    return f"{kind} {package}.{getattr(value, '__qualname__', getattr(value, '__name__', ''))}"


@lru_cache(maxsize=512)
def _digest(code: CodeType) -> str:
    constants = [sorted(map(repr, c)) if isinstance(c, frozenset) else describe(c) for c in code.co_consts]
    arguments = code.co_argcount, code.co_kwonlyargcount, code.co_varnames
    parts = code.co_code, getattr(code, "co_exceptiontable", b""), code.co_names, arguments, constants
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
