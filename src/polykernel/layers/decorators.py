"""Putting a function in the place of another, inside its decorators."""

from types import CellType, CodeType, FunctionType
from typing import Any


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


def redecorated(decorated: Any, function: FunctionType) -> FunctionType:
    """`function` inside copies of the decorators' wrappers."""
    chain = wrapper_chain(decorated)
    # In a wrapper's copy only the cell with the wrapped function is new. Its reference to itself still leads
    # to the original, so `type(self).forward is wrapper`, on which checkpointing may depend, stays true.
    for wrapper, wrapped in zip(chain[-2::-1], chain[::-1], strict=False):
        new = [CellType(function) if _holds(cell, wrapped) else cell for cell in wrapper.__closure__ or ()]
        inner, function = function, copy_function(wrapper, wrapper.__code__, new)
        function.__wrapped__ = inner  # type: ignore[attr-defined]
    return function


def copy_function(
    model: FunctionType, code: CodeType, closure: list[CellType], names: dict[str, Any] | None = None
) -> FunctionType:
    """`names` are its globals, if not the model's."""
    function = FunctionType(
        code, names or model.__globals__, model.__name__, model.__defaults__, tuple(closure)
    )
    for name in ("__kwdefaults__", "__qualname__", "__module__", "__doc__"):
        setattr(function, name, getattr(model, name))
    vars(function).update(vars(model))
    return function


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # An empty cell.
        return False
