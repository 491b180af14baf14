"""What code can see besides its arguments. Before the code is run, each such thing is noted or refused."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.introspection import NN_BINDINGS
from .bytecode import Names, names_in, returned_global
from .formulas import Refusal
from .routes import BINDINGS, MISSING, TENSOR, Route, Step, describe, follow, is_constant, is_primitive

_PURE_PACKAGES = {"torch", "math", "numpy", "operator", "_operator", "functools", "_functools", "typing"}
# Not `len` or `range`: they would carry a size past the tracer, which must see every branch on one.
_PURE_BUILTINS = {"super", "isinstance", "getattr", "hasattr", "float", "int", "tuple", "min", "max", "pow"}
_PURE_BUILTINS |= {"enumerate"}
# The parts of those packages that read or change process-wide state, which the tracer does not see.
_STATEFUL = re.compile(
    r"(is|are|get|set)_(?!floating_point).*|.*(autocast|random|seed).*|distributed|cuda|backends"
)
_PRIVATE_QUERY = re.compile(r"_(is|are|get|set|has|len)_.*|has_torch_function.*|typename")
_SPECIAL = re.compile(r"__(class|dict|globals|closure|code|self|func|getattribute|torch_\w+)__")
# Tests for these would answer for the samples, and not for the layer's tensors.
_UNLIKE_SAMPLES = (Tensor, torch.Size, torch.SymInt, torch.SymFloat, torch.device)

IMPORT = "__import__"

Place = tuple[Route, Any]  # A value, and how it is reached.


class Dependencies:
    """All that the examined code reaches by name, with a description of each."""

    def __init__(self) -> None:
        self.found: dict[Route, str] = {}
        self._checked: set[tuple[Route, bool]] = set()
        self._active: list[FunctionType] = []

    def step(self, place: Place, *steps: Step) -> Place:
        route, value = place
        for step in steps:
            route, value = (*route, step), follow(value, step, {})
            self.found[route] = describe(value)
        return route, value

    def note_code(self, place: Place) -> None:
        if isinstance(place[1], FunctionType):
            self.step(place, ("attribute", "__code__"))

    def note_class(self, place: Place) -> None:
        """The code has asked for the class of `self`. Only for `super` may a subclass take its place."""
        if describe(isinstance) in self.found.values():
            self.found[place[0]] = describe(place[1])

    def require_pure(
        self, place: Place, owner: Place | None = None, name: str = "", tables: Collection[str] = ()
    ) -> None:
        """Refuse a value through which code reaches state that cannot be checked on each call.

        `owner` is the class of a method. `tables` are globals whose entries are checked as they are used,
        and IMPORT if imports are.
        """
        route, value = place
        if (route, bool(tables)) in self._checked or is_constant(value) or value is MISSING:
            return
        if flag := _flag_behind(value):
            self.note_code(place)
            self.step(place, ("global", flag))
            return
        own_name = str(getattr(value, "__name__", "")) if callable(value) else ""
        name = name or own_name or "a callable"
        is_torchs = isinstance(value, BuiltinFunctionType) or (
            isinstance(value, FunctionType) and is_primitive(value)
        )
        if _STATEFUL.fullmatch(own_name) or (is_torchs and _PRIVATE_QUERY.fullmatch(own_name)):
            raise Refusal(f"it uses {name}, which may differ from call to call")
        if isinstance(value, partial):
            self.require_pure(self.step(place, ("attribute", "func")), name=name)
            self.require_pure_items(self.step(place, ("attribute", "args")), name)
            self.require_pure_items(self.step(place, ("attribute", "keywords")), name)
        elif isinstance(value, (staticmethod, property)):
            inner = self.step(place, ("attribute", "fget" if isinstance(value, property) else "__func__"))
            self.require_pure(inner, owner if isinstance(value, property) else None, name)
        elif isinstance(value, FunctionType) and is_primitive(value):
            self.note_code(place)
            if value.__globals__ is vars(nn.functional) and own_name in value.__code__.co_names:
                self._namesake(place, own_name)
        elif isinstance(value, FunctionType):
            self._function(place, owner, tables)
        elif not _is_harmless(value):
            raise Refusal(f"it uses {name}, whose effects cannot be traced")
        self._checked.add((route, bool(tables)))

    def require_pure_items(self, place: Place, name: str) -> None:
        items = place[1]
        if isinstance(items, Mapping):
            self.step(place, ("length", None))
        if not is_constant(items):
            for key in items if isinstance(items, Mapping) else range(len(items)):
                self.require_pure(self.step(place, ("item", key)), name=name)

    def _namesake(self, place: Place, name: str) -> None:
        """What a function of torch.nn.functional hands its work to."""
        names = place[1].__code__.co_names
        if NN_BINDINGS is None:
            raise Refusal(f"it uses {name}, whose implementation cannot be checked in this version of torch")
        if NN_BINDINGS.__name__.rpartition(".")[2] in names and hasattr(NN_BINDINGS, name):
            self.require_pure(self.step((BINDINGS, NN_BINDINGS), ("attribute", name)))
        elif "torch" in names and hasattr(torch, name):
            self.require_pure(self.step(place, ("global", "torch"), ("attribute", name)))
        elif hasattr(Tensor, name):
            self.require_pure(self.step((TENSOR, Tensor), ("attribute", name)))

    def _function(self, place: Place, owner: Place | None, tables: Collection[str]) -> None:
        function = place[1]
        self.note_code(place)
        names = names_in(function.__code__)
        if names.imports and IMPORT not in tables:
            raise Refusal(f"it imports {names.imports[0]}")
        if function in self._active:
            return
        queries = {name for name, *_ in names.outer if _flag_behind(function.__globals__.get(name))}
        queries -= {*names.attributes, *(name for chain in names.outer for name in chain[1:])}
        if stateful := min(filter(_STATEFUL.fullmatch, names.mentioned - queries), default=None):
            raise Refusal(f"it uses {stateful}, which may differ from call to call")
        special = [*filter(_SPECIAL.fullmatch, (*names.attributes, *names.strings))]
        if special or (names.of_class and owner is None):
            raise Refusal(f"it uses {min(special, default='__class__')}, which may differ from call to call")
        self._active.append(function)
        try:
            self._outer_names(place, names, owner, tables)
            for kind in ("__defaults__", "__kwdefaults__"):
                # Without defaults, every call has passed all the arguments.
                if getattr(function, kind):
                    self.require_pure_items(self.step(place, ("attribute", kind)), "a default argument")
            for name in (name for name in vars(function) if not name.startswith("_")):
                self.step(place, ("attribute", name))
        finally:
            self._active.pop()
        for name in (*names.attributes, *names.operators):
            if callable(getattr(Tensor, name, None)):
                method = self.step((TENSOR, Tensor), ("attribute", name))
                if not (isinstance(method[1], FunctionType) and is_primitive(method[1])):
                    self.require_pure(method, name=f"Tensor.{name}")

    def _outer_names(self, place: Place, names: Names, owner: Place | None, tables: Collection[str]) -> None:
        cells = place[1].__code__.co_freevars
        for name, *attributes in names.outer:
            start = self.step(place, ("cell", cells.index(name)) if name in cells else ("global", name))
            if isinstance(start[1], bool):
                raise Refusal(f"it depends on the flag {name}, which may change")
            if name not in tables or name in cells:
                self._chain(start, name, attributes, names, owner)
        # Before Python 3.12, `super()` finds its class without an instruction.
        if "__class__" in cells:
            self._chain(self.step(place, ("cell", cells.index("__class__"))), "super", (), names, owner)
        for chain in names.of_class if owner else ():
            self._chain(owner or place, "self.__class__", chain, names, owner)

    def _chain(
        self, place: Place, name: str, attributes: Iterable[str], names: Names, owner: Place | None
    ) -> None:
        for attribute in attributes:
            value = place[1]
            if isinstance(value, type) and issubclass(value, nn.Module) and attribute != "__name__":
                place = self.step(place, ("member", attribute))
            elif isinstance(value, (ModuleType, type, FunctionType)):
                place = self.step(place, ("attribute", attribute))
            else:
                break
            name = f"{name}.{attribute}"
        value = place[1]
        if isinstance(value, type) and issubclass(value, nn.Module):
            self._class(place, names, owner)
            return
        # Only a method gets the stand-in for `self`, whose class is known.
        self.require_pure(place, owner if place[0][-1][0] == "member" else None, name)
        for string in names.strings if isinstance(value, FunctionType) else ():
            self.require_pure(self.step(place, ("attribute", string)), name=f"{name}.{string}")

    def _class(self, place: Place, names: Names, owner: Place | None) -> None:
        """A class that is called or passed on, as to `super`. Any attribute in the code could be its own."""
        cls, wanted = place[1], [*names.attributes, *names.strings]
        places = [place]
        if owner is not None and cls in owner[1].__mro__:
            # `super` goes by the instance's class, in which others may come between this one and its bases.
            later = owner[1].__mro__[owner[1].__mro__.index(cls) + 1 :]
            offset = len(owner[1].__mro__)
            places += [
                self.step(owner, ("base", owner[1].__mro__.index(base) - offset))
                for base in later
                if base not in nn.Module.__mro__
            ]
        else:
            wanted.append("forward")
            self.note_code(self.step(place, ("member", "__init__")))
        for each in places:
            for name in wanted:
                is_own = getattr(each[1], name, MISSING) is not getattr(nn.Module, name, MISSING)
                if is_own or name in names.strings:
                    self.require_pure(self.step(each, ("member", name)), owner, name)


def _flag_behind(value: Any) -> str | None:
    """The global that a function such as `is_torch_npu_available` returns, which each call can look at."""
    name = returned_global(value)
    return name if name and isinstance(value.__globals__.get(name), bool) else None


def _is_harmless(value: Any) -> bool:
    if isinstance(value, type) and issubclass(value, Exception):
        return True
    if isinstance(value, type) and (
        issubclass(value, _UNLIKE_SAMPLES) or type(value).__name__ == "tensortype"
    ):
        return value is Tensor
    if isinstance(value, (MethodDescriptorType, WrapperDescriptorType)):
        return value.__objclass__ in Tensor.__mro__
    if isinstance(value, (type, BuiltinFunctionType)):
        package = (value.__module__ or "").partition(".")[0]
        if isinstance(value, type) and issubclass(value, nn.Module):
            return False
        return package in _PURE_PACKAGES or (package == "builtins" and value.__name__ in _PURE_BUILTINS)
    # Not a Python module that is passed on: what is read from it could not be noted.
    return isinstance(value, (torch.memory_format, torch.layout)) or type(value).__name__ == "ufunc"
