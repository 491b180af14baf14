"""Reading a module's attributes, and running its code without letting that code touch the module."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from .formulas import Formula, Path, Refusal
from .purity import is_constant, require_pure


def read(module: object, path: Path) -> Any:
    """The value at `path`. A missing attribute reads as None."""
    for name in path:
        module = getattr(module, name, None)
    return module


def facts_hold(module: nn.Module, formula: Formula) -> bool:
    """Whether the module is still set up as it was when `formula` was found."""
    for path, expected in formula.facts:
        value = read(module, path)
        if type(value) is not type(expected) or value != expected:
            return False
    return True


def summarize(module: nn.Module, path: Path) -> object:
    """All that recognition can learn from an attribute, in a form that is equal for equal layers."""
    value = read(module, path)
    if isinstance(value, Tensor):
        return Tensor, tuple(value.shape), value.is_floating_point()
    if isinstance(value, MethodType) and value.__self__ is module:
        return MethodType, value.__func__
    if isinstance(value, partial):
        return partial, value.func, repr(value.args), repr(value.keywords)
    return type(value), value if is_constant(value) else id(value) if callable(value) else None


@dataclass
class Reads:
    """What the examined code has asked of its module, over all runs."""

    settings: dict[Path, Any] = field(default_factory=dict)
    tensors: dict[str, None] = field(default_factory=dict)
    methods: dict[str, None] = field(default_factory=dict)
    overridden: set[Path] = field(default_factory=set)

    def paths(self) -> list[Path]:
        return [*self.settings, *((name,) for name in (*self.tensors, *self.methods))]


def stand_in(
    module: nn.Module, reads: Reads, tensor_for: Callable[[str], Tensor], overrides: Mapping[Path, Any]
) -> Any:
    """A read-only `self` for the module's code, with tensors from `tensor_for` and reads noted in `reads`."""

    def fetch(owner: object, path: Path) -> Any:
        name = path[-1]
        if name == "__class__":  # For isinstance and super.
            return type(owner)
        if path in overrides:
            reads.overridden.add(path)
            return overrides[path]
        if owner is module and isinstance(found := inspect.getattr_static(module, name, None), property):
            require_pure(found.fget, type(module))
            return found.__get__(root)
        try:
            value = getattr(owner, name)
        except AttributeError:
            reads.settings[path] = None
            raise
        return admit(value, path)

    def admit(value: Any, path: Path) -> Any:
        label = "self." + ".".join(path)
        if isinstance(value, Tensor) and len(path) == 1:
            reads.tensors[path[0]] = None
            return tensor_for(path[0])
        if isinstance(value, nn.Module):
            raise Refusal(f"it uses the submodule {label}")
        if is_constant(value):
            reads.settings[path] = value
            return value
        if callable(value) and len(path) == 1:
            return admit_callable(value, path[0])
        if callable(value) or isinstance(value, Tensor) or not hasattr(value, "__dict__"):
            raise Refusal(f"it uses {label}, a {type(value).__name__}")
        return _View(fetch, value, path)

    def admit_callable(value: Any, name: str) -> Any:
        if name in vars(module):
            reads.settings[(name,)] = value
        else:
            reads.methods[name] = None
        if not (isinstance(value, MethodType) and value.__self__ is module):
            require_pure(value)
            return value
        if isinstance(value.__func__, FunctionType):
            require_pure(value.__func__, type(module))
        return MethodType(value.__func__, root)

    root = _View(fetch, module, ())
    return root


class _View:
    def __init__(self, fetch: Callable[[object, Path], Any], owner: object, path: Path) -> None:
        object.__setattr__(self, "source", (fetch, owner, path))

    def __getattribute__(self, name: str) -> Any:
        fetch, owner, path = object.__getattribute__(self, "source")
        return fetch(owner, (*path, name))

    def __setattr__(self, name: str, value: object) -> None:
        raise Refusal(f"it assigns to the attribute {name}")

    def __bool__(self) -> bool:
        raise Refusal("it branches on an object that may change")
