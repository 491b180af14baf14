"""Sizes that traced code may hand to torch, and that it cannot turn into Python's numbers.

They are symbolic to torch, whose functions accept them. A subclass of int would be read behind its back, by
`math.log(n)`, `0.5 * n` or `table[n]`.
"""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from .conditions import SampleError
from .formulas import Refusal

DEPENDS_ON_SHAPE = "what it computes depends on the input's shape"


class _Symbolic:
    """Only a sum of sizes or a product of their powers, since a few samples tell any two of those apart."""

    def __init__(
        self, value: Any, of_width: bool = False, linear: bool = True, monomial: bool = True
    ) -> None:
        self._value, self._linear, self._monomial = value, linear, monomial
        self._of_width = of_width  # Whether it comes from last dimensions alone.

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For isinstance.
        return type(self._value)

    def __getattr__(self, name: str) -> NoReturn:
        if name == "__torch_function__":
            raise AttributeError(name)
        _refuse()


class Size(_Symbolic, torch.SymInt):  # type: ignore[misc]
    """The length of a dimension that may differ from call to call."""

    # Whether the code may test that it equals another such, as an assertion does.
    is_comparable = False


class _Ratio(_Symbolic, torch.SymFloat):  # type: ignore[misc]
    """A float computed from a Size."""


def is_symbolic(value: object) -> bool:
    return type(value) in (Size, _Ratio)


def plain(value: Any) -> Any:
    """The ordinary number behind a Size. Anything else is returned as it is."""
    return value._value if is_symbolic(value) else value


def may_scale(value: Any) -> bool:
    """Whether arithmetic on tensors may use the value, as a mean uses the width."""
    return not is_symbolic(value) or (value._of_width and value._monomial)


def overshoots(operation: str, shape: tuple[int, ...], arguments: tuple[Any, ...]) -> bool:
    """Whether a slice or split reaches past the sample's end. It would cut into a larger input."""
    if operation == "split":
        size, axis = (*arguments, 0)[:2]
        return isinstance(size, int) and size > shape[axis]
    if operation != "__getitem__":
        return False
    index = arguments[0] if isinstance(arguments[0], tuple) else arguments
    parts = [part for part in index if part is not None]
    gap = next((axis for axis, part in enumerate(parts) if part is ...), len(parts))
    sizes = (*shape[:gap], 0, *shape[len(shape) - len(parts) + gap + 1 :])
    return any(
        isinstance(bound, int) and abs(bound) > size
        for part, size in zip(parts, sizes, strict=False)
        if isinstance(part, slice)
        for bound in (part.start, part.stop)
    )


def _refuse(*_: object, **__: object) -> NoReturn:
    raise Refusal(DEPENDS_ON_SHAPE)


def _arithmetic(name: str, reflected: bool) -> Callable[..., Any]:
    def method(this: Any, other: Any) -> Any:
        if not isinstance(plain(other), (int, float)):
            return NotImplemented
        left, right = (other, this) if reflected else (this, other)
        sizes = [each for each in (left, right) if is_symbolic(each)]
        linear, monomial = all(each._linear for each in sizes), all(each._monomial for each in sizes)
        if name in ("add", "sub"):
            monomial = False
        elif name == "pow" or len(sizes) == 2 or (name != "mul" and is_symbolic(right)):
            linear = False
        if not (linear or monomial) or (name == "pow" and is_symbolic(right)):
            _refuse()
        if name == "floordiv" and plain(left) % plain(right):
            raise SampleError(DEPENDS_ON_SHAPE)  # It may be one step of many.
        result = getattr(operator, name)(plain(left), plain(right))
        of_width = name != "floordiv" and all(each._of_width for each in sizes)
        return (Size if isinstance(result, int) else _Ratio)(result, of_width, linear, monomial)

    return method


def _is_equal(this: Any, other: Any) -> bool:
    """Sizes that differ end the sample, so that only sizes which are equal on every sample get through."""
    if not (type(other) is Size and this.is_comparable and other.is_comparable):
        _refuse()
    if plain(this) != plain(other):
        raise SampleError(DEPENDS_ON_SHAPE)
    return True


_KEPT = {"__init__", "__new__", "__class__", "__getattribute__", "__setattr__", "__init_subclass__"}
_REFUSED = {"__index__", "__int__", "__float__", "__format__", "__round__", "__divmod__", "__rdivmod__"}
for _number in (Size, _Ratio):
    for _name, _member in {
        **vars(torch.SymInt),
        **vars(torch.SymFloat),
        **dict.fromkeys(_REFUSED, _refuse),
    }.items():
        if (callable(_member) or isinstance(_member, property)) and _name not in _KEPT:
            setattr(_number, _name, property(_refuse) if isinstance(_member, property) else _refuse)
    for _name in ("add", "sub", "mul", "truediv", "floordiv", "pow"):
        setattr(_number, f"__{_name}__", _arithmetic(_name, reflected=False))
        setattr(_number, f"__r{_name}__", _arithmetic(_name, reflected=True))
    setattr(_number, "__neg__", lambda size: size * -1)  # noqa: B010
setattr(Size, "__eq__", _is_equal)  # noqa: B010
setattr(Size, "__ne__", lambda this, other: not _is_equal(this, other))  # noqa: B010
