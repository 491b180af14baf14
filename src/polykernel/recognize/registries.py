"""Global tables of functions, such as activations by name. Their entries are taken as fixed."""

from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType
from typing import Any, NoReturn

from torch import nn

from .attributes import Reads, stand_in
from .formulas import Refusal
from .purity import Checked, require_pure


def with_checked_registries(function: Any) -> Any:
    """A copy of the function, in which each global table vouches for what is looked up in it."""
    if not isinstance(function, FunctionType):
        return function
    scope = function.__globals__
    names = [name for name in function.__code__.co_names if isinstance(scope.get(name), Mapping)]
    if not names:
        return function
    scope = scope | {name: _Registry(name, scope[name]) for name in names}
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Registry(Checked):
    def __init__(self, name: str, table: Mapping[Any, Any]) -> None:
        self._name, self._table = name, table

    def __getitem__(self, key: Any) -> Callable[..., Any]:
        if key not in self._table or not callable(entry := self._table[key]):
            self._refuse()
        if not isinstance(entry, nn.Module):
            require_pure(entry)
            return entry  # type: ignore[no-any-return]
        # A module that the table keeps has a state that may change, and one that it makes afresh has none.
        if entry is self._table[key] or type(entry).__call__ is not nn.Module.__call__:
            self._refuse()
        require_pure(type(entry).forward, type(entry))
        return partial(type(entry).forward, stand_in(entry, Reads(), self._refuse, {}))

    def _refuse(self, *_: object) -> NoReturn:
        raise Refusal(f"it uses {self._name}, whose effects cannot be traced")

    __getattr__ = __contains__ = __iter__ = __bool__ = __eq__ = __setitem__ = __delitem__ = _refuse
