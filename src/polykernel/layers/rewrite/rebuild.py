"""From an edited syntax tree to a function that stands exactly where the original stood."""

import ast
import sys
from collections.abc import Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from ...recognize.bytecode import code_objects
from .source import Source, compile_like


def wrapper_chain(forward: Any) -> list[FunctionType]:
    """The decorators' wrappers from the outside in, then the function itself.

    Raises LookupError for a wrapper that cannot be copied to call another function.
    """
    chain = [forward]
    while isinstance(wrapper := chain[-1], FunctionType):
        if not hasattr(wrapper, "__wrapped__"):
            return chain
        if not any(_holds(cell, wrapper.__wrapped__) for cell in wrapper.__closure__ or ()):
            break
        chain.append(wrapper.__wrapped__)
    raise LookupError("its forward has a decorator that cannot be put around another function")


def rebuild(decorated: Any, source: Source, values: Mapping[str, Any]) -> FunctionType:
    """Compile `source` with the original's globals, decorators and closure, to which `values` are added."""
    before = (original := wrapper_chain(decorated)[-1]).__code__
    cells = dict(zip(before.co_freevars, original.__closure__ or (), strict=True))
    cells.update({name: CellType(value) for name, value in values.items()})
    # Never run: it only gives the function its scopes. Mangling ignores the class name's leading underscores.
    names = ", ".join(name for name in cells if name != "__class__")
    shell: Any = ast.parse(f"def scope({names}):\n class ___{source.class_name}: pass")
    shell.body[0].body[0].body = [source.tree]
    source.tree.decorator_list = []
    code = next(code for code in code_objects(compile_like(shell, before)) if code.co_name == before.co_name)
    if sys.version_info >= (3, 11):
        code = code.replace(co_qualname=before.co_qualname)
    # A function from outside any class has no __class__, and its super() goes on failing without one.
    function = _copy(original, code, [cells.get(name, CellType()) for name in code.co_freevars])
    return redecorated(decorated, function)


def redecorated(decorated: Any, function: FunctionType) -> FunctionType:
    """`function` inside copies of the decorators' wrappers."""
    chain = wrapper_chain(decorated)
    # In a wrapper's copy only the cell with the wrapped function is new. Its reference to itself still leads
    # to the original, so `type(self).forward is wrapper`, on which checkpointing may depend, stays true.
    for wrapper, wrapped in zip(chain[-2::-1], chain[::-1], strict=False):
        new = [CellType(function) if _holds(cell, wrapped) else cell for cell in wrapper.__closure__ or ()]
        inner, function = function, _copy(wrapper, wrapper.__code__, new)
        function.__wrapped__ = inner  # type: ignore[attr-defined]
    return function


def _copy(model: FunctionType, code: CodeType, closure: list[CellType]) -> FunctionType:
    function = FunctionType(code, model.__globals__, model.__name__, model.__defaults__, tuple(closure))
    for name in ("__kwdefaults__", "__qualname__", "__module__", "__doc__"):
        setattr(function, name, getattr(model, name))
    vars(function).update(vars(model))
    return function


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # An empty cell.
        return False
