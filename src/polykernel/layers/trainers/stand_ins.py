"""Attributes that are set on a trainer until `restore`. They neither keep it alive nor pass to its copies."""

from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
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
            self.set_method(owner, _REDUCE, self._reduce)
            self.undo.callback(_restore, ref(owner), self._set[id(owner)])
        attributes = vars(owner)
        self._set[id(owner)][name] = ref(value), {name: attributes[name]} if name in attributes else {}
        attributes[name] = value

    def set_method(self, owner: object, name: str, function: Callable[..., Any]) -> None:
        self.set(owner, name, WeaklyBound(owner, name, function))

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


class WeaklyBound:
    """`function(owner, ...)` in the place of a method. A bound one would keep the weights until the next GC.

    It has the signature of the class's method, and is copied and pickled as that would be.
    """

    def __init__(self, owner: object, name: str, function: Callable[..., Any]) -> None:
        self._owner, self._function = ref(owner), function
        self.__name__, self.__qualname__ = name, f"{type(owner).__qualname__}.{name}"
        self.__doc__ = getattr(type(owner), name).__doc__

    @property
    def __self__(self) -> Any:
        if (owner := self._owner()) is None:
            raise ReferenceError(f"{self.__qualname__} outlived its trainer; keep a reference to that")
        return owner

    @property
    def __func__(self) -> Any:
        return getattr(type(self.__self__), self.__name__)

    @property
    def __wrapped__(self) -> Any:
        return MethodType(self.__func__, self.__self__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self.__self__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self.__name__)
