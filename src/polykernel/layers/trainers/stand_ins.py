"""Attributes that are set on a trainer until `restore`. They neither keep it alive nor pass to its copies."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any
from weakref import ref

_REDUCE = "__reduce_ex__"  # copy and pickle look it up on the instance.
_Hidden = dict[str, tuple[ref[Any], dict[str, Any]]]  # By name: our attribute, and any that it hides.


class StandIns:
    def __init__(self) -> None:
        self.undo = ExitStack()
        self._set: dict[int, _Hidden] = {}

    def set(self, owner: object, name: str, value: object) -> None:
        if id(owner) not in self._set:
            self._set[id(owner)] = {}
            self.set(owner, _REDUCE, weakly_bound(owner, self._reduce))
            self.undo.callback(_restore, ref(owner), self._set[id(owner)])
        attributes = vars(owner)
        self._set[id(owner)][name] = ref(value), {name: attributes[name]} if name in attributes else {}
        attributes[name] = value

    def _reduce(self, owner: Any, protocol: int) -> tuple[Any, ...]:
        function, args, state, *rest = getattr(type(owner), _REDUCE)(owner, protocol)
        return (
            function,
            args,
            _put_back({**state}, self._set[id(owner)]) if type(state) is dict else state,
            *rest,
        )


def _restore(owner: ref[Any], hidden: _Hidden) -> None:
    _put_back(getattr(owner(), "__dict__", {}), hidden)


def _put_back(attributes: dict[str, Any], hidden: _Hidden) -> dict[str, Any]:
    for name, (ours, earlier) in hidden.items():
        if name in attributes and attributes[name] is ours():
            del attributes[name]
            attributes.update(earlier)
    return attributes


def weakly_bound(owner: object, function: Callable[..., Any]) -> Callable[..., Any]:
    """For the owner's own attributes, where a bound method would keep the weights until the next GC."""
    reference = ref(owner)

    @wraps(function)
    def method(*args: Any, **kwargs: Any) -> Any:
        return function(reference(), *args, **kwargs)

    return method
