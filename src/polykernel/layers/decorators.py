"""Putting a function in the place of another, inside its decorators."""

from collections.abc import Mapping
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
        if not closes_over(wrapper, wrapper.__wrapped__):
            break
        chain.append(wrapper.__wrapped__)
    raise LookupError("its forward has a decorator that cannot be put around another function")


def redecorated(decorated: Any, function: FunctionType) -> FunctionType:
    """`function` inside copies of the decorators' wrappers."""
    chain = wrapper_chain(decorated)
    # In a wrapper's copy only the cell with the wrapped function is new. Its reference to itself still leads
    # to the original, so `type(self).forward is wrapper`, on which checkpointing may depend, stays true.
    for wrapper, wrapped in zip(chain[-2::-1], chain[::-1], strict=False):
        function = with_cell(wrapper, wrapped, function)
    return function


def closes_over(function: FunctionType, value: object) -> bool:
    return any(_holds(cell, value) for cell in function.__closure__ or ())


def with_cell(wrapper: FunctionType, old: object, new: object) -> FunctionType:
    """A copy that has `new` wherever it had `old`."""
    cells = [CellType(new) if _holds(cell, old) else cell for cell in wrapper.__closure__ or ()]
    copy = copy_function(wrapper, wrapper.__code__, cells)
    if vars(copy).get("__wrapped__") is old:
        vars(copy)["__wrapped__"] = new
    return copy


def with_globals(function: FunctionType, names: Mapping[str, Any]) -> FunctionType:
    """A copy that finds these among its globals."""
    return copy_function(
        function, function.__code__, [*(function.__closure__ or ())], {**function.__globals__, **names}
    )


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
