"""The state of a module that has a forward of its own, as picklers and `copy` get it.

pickle stores a method by its name. dill and cloudpickle would store its function and all its globals.
"""

import copy
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

GETTER = "__getstate__"


def store_forward_by_name(module: nn.Module) -> None:
    vars(module)[GETTER] = partial(_state, module)


def _state(module: nn.Module) -> Any:
    state = type(module).__getstate__(module)
    if not isinstance(state, dict) or (record := state.get("_polykernel")) is None:
        return state
    state = {"_polykernel": record, **state}  # Unpickling needs it before the forward.
    return {
        name: _ByName(value) if type(value) is MethodType and value.__func__ is record.function else value
        for name, value in state.items()
        if name != GETTER  # A shallow copy must not have the original's. The record gives others their own.
    }


class _ByName:
    def __init__(self, method: MethodType) -> None:
        self.__wrapped__, self.__func__ = method, method.__func__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A shallow copy is left with this object."""
        return self.__wrapped__(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> MethodType:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__wrapped__.__self__, "forward")
