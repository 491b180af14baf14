"""Running a module's code without letting that code touch the module."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NoReturn

from torch import Tensor, nn

from .facts import Facts, Path, read
from .formulas import Refusal
from .purity import Dependencies, Place
from .routes import CLASS, MISSING, OBJECT, Route, is_constant


def summarize(module: nn.Module, path: Path) -> object:
    """All that recognition can learn from an attribute, in a form that is equal for equal layers."""
    value = read(module, path, MISSING)
    if isinstance(value, Tensor):
        return Tensor, tuple(value.shape), value.is_floating_point()
    if isinstance(value, MethodType) and value.__self__ is module:
        return MethodType, value.__func__, path[0] in vars(module)
    if isinstance(value, partial):
        return partial, value.func, repr(value.args), repr(value.keywords)
    return type(value), value if is_constant(value) else id(value) if callable(value) else None


@dataclass
class Reads:
    """What the examined code has asked of its module and of the rest of the program, over all runs."""

    settings: dict[Path, Any] = field(default_factory=dict)
    tensors: dict[str, None] = field(default_factory=dict)
    methods: dict[str, bool] = field(default_factory=dict)  # Whether an instance can override each.
    overridden: set[Path] = field(default_factory=set)
    code: Dependencies = field(default_factory=Dependencies)

    def paths(self) -> list[Path]:
        return [*self.settings, *((name,) for name in (*self.tensors, *self.methods))]

    def facts(
        self, module: nn.Module | None, function: Callable[..., Any] | None = None, free: object = None
    ) -> dict[str, Any]:
        """A formula's fields, for a module like the examined one. The setting at `free` may change."""
        settings = tuple(
            (path, read(module, path, MISSING) if callable(value) else value)
            for path, value in self.settings.items()
            if path != free
        )
        inherited = tuple(name for name, can_override in self.methods.items() if can_override)
        facts = Facts(settings, inherited, tuple(self.code.found.items()), function)
        return {"facts": facts, "has_callable_facts": any(callable(value) for _, value in settings)}


@dataclass
class Reader:
    """Answers what a module's code asks of `self`. It keeps no view, so that no cycle holds the module."""

    module: nn.Module
    reads: Reads
    tensors: Mapping[str, Tensor]  # In place of the module's own.
    overrides: Mapping[Path, Any]
    refusal: str = "it uses {}"  # For any other tensor.
    route: Route = CLASS

    def stand_in(self) -> Any:
        """A read-only `self` for the module's code, with its reads noted in `reads`."""
        return _View(self, self.module, ())

    @property
    def cls(self) -> Place:
        return self.route, type(self.module)

    def fetch(self, owner: object, path: Path) -> Any:
        name = path[-1]
        if name == "__class__":  # For isinstance and super.
            if owner is self.module:
                self.reads.code.note_class(self.cls)
            return type(owner)
        if path in self.overrides:
            self.reads.overridden.add(path)
            return self.overrides[path]
        if owner is self.module and name not in vars(owner):
            member = inspect.getattr_static(type(owner), name, None)
            if isinstance(member, (property, FunctionType, staticmethod)):
                self.reads.methods[name] = not isinstance(member, property)
                code = self.reads.code
                code.require_pure(code.step(self.cls, ("member", name)), self.cls)
                return member.__get__(self.stand_in())
        try:
            value = getattr(owner, name)
        except AttributeError:
            self.reads.settings[path] = MISSING
            raise
        return self._admit(value, path)

    def _admit(self, value: Any, path: Path) -> Any:
        label = "self." + ".".join(path)
        if isinstance(value, Tensor) and len(path) == 1:
            self.reads.tensors[path[0]] = None
            # A property that the class gains would hide it.
            self.reads.code.step(self.cls, ("tensor member", path[0]))
            if path[0] not in self.tensors:
                raise Refusal(self.refusal.format(label))
            return self.tensors[path[0]]
        if isinstance(value, nn.Module):
            raise Refusal(f"it uses the submodule {label}")
        if is_constant(value):
            self.reads.settings[path] = value
            return value
        if callable(value) and len(path) == 1:
            return self._admit_callable(value, path)
        if callable(value) or isinstance(value, Tensor) or not hasattr(value, "__dict__"):
            raise Refusal(f"it uses {label}, a {type(value).__name__}")
        self.reads.settings[path] = OBJECT
        return _View(self, value, path)

    def _admit_callable(self, value: Any, path: Path) -> Any:
        self.reads.settings[path] = value
        code, place = self.reads.code, ((("setting", path),), value)
        if not (isinstance(value, MethodType) and value.__self__ is self.module):
            code.require_pure(place)
            return value
        code.require_pure(code.step(place, ("attribute", "__func__")), self.cls)
        return MethodType(value.__func__, self.stand_in())


class _View:
    def __init__(self, reader: Reader, owner: object, path: Path) -> None:
        object.__setattr__(self, "source", (reader, owner, path))

    def __getattribute__(self, name: str) -> Any:
        reader, owner, path = object.__getattribute__(self, "source")
        return reader.fetch(owner, (*path, name))

    def __setattr__(self, name: str, value: object) -> None:
        raise Refusal(f"it assigns to the attribute {name}")

    def _refuse(self, *_: object) -> NoReturn:
        raise Refusal("it branches on an object that may change")

    __bool__ = __eq__ = __hash__ = __repr__ = __getitem__ = __contains__ = __float__ = __int__ = _refuse
