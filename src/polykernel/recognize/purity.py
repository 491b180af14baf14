"""Whether code can see or change anything but its arguments. This is decided before the code is run."""

import dis
import inspect
import re
from collections.abc import Iterator
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch

from .formulas import Refusal

_PURE_PACKAGES = {"torch", "math", "numpy", "operator", "_operator", "functools", "typing"}
# Not `len` or `range`: they would carry a size past the tracer, which must see every branch on one.
_PURE_BUILTINS = {"super", "isinstance", "getattr", "hasattr", "float", "int", "tuple", "min", "max", "pow"}
# The parts of those packages that read or change process-wide state, which the tracer does not see.
_STATEFUL = re.compile(
    r"(is|are|get|set)_(?!floating_point).*|.*(autocast|random|seed).*|distributed|cuda|backends"
)
_WRITES = {"STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"}


class Checked:
    """An object that refuses, as it is used, whatever would not be pure."""


def is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(is_constant(item) for item in value)
    return value is None or isinstance(value, (bool, int, float, str, torch.dtype))


def require_pure(function: Any, owner: type | None = None) -> None:
    """Refuse a callable that reaches state outside its arguments. `owner` is the class of a method."""
    _check_value(getattr(function, "__name__", "a callable"), function, owner, set())


def _check_value(name: str, value: Any, owner: type | None, seen: set[int]) -> None:
    if id(value) in seen or is_constant(value) or isinstance(value, Checked):
        return
    seen.add(id(value))
    if callable(value) and _STATEFUL.fullmatch(str(getattr(value, "__name__", ""))):
        raise Refusal(f"it uses {name}, which may differ from call to call")
    if isinstance(value, partial):
        for part in (value.func, *value.args, *value.keywords.values()):
            _check_value(name, part, None, seen)
    elif isinstance(value, FunctionType):
        # Not `__module__`, which a wrapper copies from the function that it wraps.
        if value.__globals__.get("__name__", "").split(".")[:2] not in (["torch"], ["torch", "nn"]):
            _check_function(value, owner, seen)
    elif not _is_harmless(value):
        raise Refusal(f"it uses {name}, whose effects cannot be traced")


def _is_harmless(value: Any) -> bool:
    if isinstance(value, ModuleType):
        package, *parts = value.__name__.split(".")
        return package in _PURE_PACKAGES and not any(map(_STATEFUL.fullmatch, parts))
    if isinstance(value, type) and issubclass(value, (Exception, torch.nn.Module)):
        return True
    if isinstance(value, (type, BuiltinFunctionType)):
        package = (value.__module__ or "").partition(".")[0]
        return package in _PURE_PACKAGES or (package == "builtins" and value.__name__ in _PURE_BUILTINS)
    return False


def _check_function(function: FunctionType, owner: type | None, seen: set[int]) -> None:
    code = function.__code__
    global_names, all_names = _names(code)
    if stateful := min(filter(_STATEFUL.fullmatch, all_names), default=None):
        raise Refusal(f"it uses {stateful}, which may differ from call to call")
    scope = function.__builtins__ | function.__globals__  # type: ignore[attr-defined]
    outer = {name: scope.get(name) for name in global_names}
    outer.update(
        zip(code.co_freevars, (cell.cell_contents for cell in function.__closure__ or ()), strict=True)
    )
    for name, value in outer.items():
        if isinstance(value, bool):
            raise Refusal(f"it depends on the flag {name}, which may change")
        _check_value(name, value, owner, seen)
    for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        _check_value("a default argument", default, None, seen)
    # Methods reached through super() or through a class are not fetched from `self`.
    classes = [value for value in outer.values() if isinstance(value, type)]
    for cls in (owner, *classes) if owner and classes else classes:
        for base in cls.__mro__:
            for name in all_names & vars(base).keys():
                if inspect.isfunction(method := getattr(base, name)):
                    _check_value(name, method, owner, seen)


@lru_cache(maxsize=512)
def _names(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals that the code and its inner functions read, and all the names that they mention."""
    global_names = []
    for instruction in (
        instruction for part in code_objects(code) for instruction in dis.get_instructions(part)
    ):
        writes_outer = instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars
        if instruction.opname in _WRITES or writes_outer:
            raise Refusal(f"it imports or assigns to the outer name {instruction.argval}")
        if instruction.opname == "LOAD_GLOBAL":
            global_names.append(instruction.argval)
    return tuple(global_names), frozenset(name for part in code_objects(code) for name in part.co_names)


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)
