"""Tracing a function that may only move, negate, add and multiply its tensors."""

from collections.abc import Callable, Sequence
from math import nan
from typing import Any, NoReturn

import torch
from torch import Tensor

from .conditions import SampleError
from .formulas import Refusal
from .sizes import DEPENDS_ON_SHAPE, Size
from .tracer import CASTS, Node, Tracer, cuts_beyond, leaves

_ARITHMETIC = {"add", "sub", "mul", "neg"}
_MOVES = {"getitem", "cat", "concat", "stack", "chunk", "split", "unbind", "unsqueeze", "transpose"}
_RESHAPES = {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "repeat_interleave"}
_OPERATIONS = _ARITHMETIC | _MOVES | _RESHAPES | {"view_as_complex", "view_as_real", "empty_like"}
# A fixed index larger than this could lie beyond the samples and yet cut into a real input.
_LARGEST_INDEX = 4


def polynomial_result(function: Callable[..., Any], arguments: Sequence[Any], compares_sizes: bool) -> Any:
    """`function(*arguments)`, provided that it is a polynomial where all its tensors are on one device."""
    tensors = leaves(arguments)
    tracer = _PolynomialTracer([tensor.dtype for tensor in tensors], compares_sizes)
    for index, tensor in enumerate(tensors):
        tracer.add_input(str(index), tensor)
    with tracer:
        result = function(*arguments)
    for output in leaves(result):
        tracer.node_of(output)
    for call in (call for call in tracer.calls if call.operation in _ARITHMETIC):
        if call.kwargs or not all(isinstance(arg, Node) for arg in call.args):
            raise Refusal("it scales or shifts by a constant")
    if tracer.largest_fixed_integer > _LARGEST_INDEX:
        raise Refusal("it has a fixed size")
    return result


class _Device(str):
    """A tensor's device, which is good only for `to`. torch takes no other subclass in a device's place."""

    def _refuse(self, *_: object) -> NoReturn:
        raise Refusal("what it computes depends on the device")

    def __getattribute__(self, name: str) -> Any:
        return super().__getattribute__(name) if name.startswith("__") else _Device._refuse(self)

    __eq__ = __ne__ = __hash__ = __format__ = __str__ = __repr__ = _refuse


class _PolynomialTracer(Tracer):
    def __init__(self, dtypes: Sequence[torch.dtype], compares_sizes: bool) -> None:
        super().__init__(_OPERATIONS, dtypes, width=None, fixed_ranks=True)
        self._compares_sizes = compares_sizes

    def _size(self, *question: Any) -> Any:
        answer = super()._size(*question)
        for size in (each for each in leaves(answer) if type(each) is Size):
            size.is_comparable = self._compares_sizes
        return answer

    def _call(
        self, func: Any, spelling: str, args: tuple[Any, ...], options: dict[str, Any], sizes: list[Any]
    ) -> Any:
        if spelling == "device":
            return _Device("cpu")
        if spelling == "promote_types":
            return func(*args, **options)
        if spelling == "__setitem__":
            return self._fill(*args)
        if spelling == "to":
            args = tuple(arg for arg in args if type(arg) is not _Device)
            options = {name: each for name, each in options.items() if type(each) is not _Device}
        is_cast = spelling in CASTS - {"contiguous", "clone"} and (spelling != "to" or args[1:] or options)
        if is_cast and args[0].is_complex():  # torch would warn of it.
            raise Refusal("it casts a complex tensor")
        if "device" in options:
            raise Refusal("it moves a tensor to a fixed device")
        return super()._call(
            _poisoned_like if spelling == "empty_like" else func, spelling, args, options, sizes
        )

    def _fill(self, target: Tensor, index: Any, value: Any) -> None:
        self.node_of(value)
        if self.node_of(target).operation != "empty_like":
            raise Refusal("it works in place")
        if value.is_complex():
            raise Refusal("it casts a complex tensor")
        if any(isinstance(part, Tensor) for part in leaves(index)):
            raise Refusal("what it computes depends on the input's values")
        if cuts_beyond("__getitem__", (target, index), {}):
            raise SampleError(DEPENDS_ON_SHAPE)
        target[index] = value


def _poisoned_like(x: Tensor, **options: Any) -> Tensor:
    """An element that the code leaves unwritten must not pass by chance."""
    return torch.full_like(x, nan, **options)
