"""Matching a method that gates one half of its input with the other to a gated operator."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from itertools import product
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..ops.activation import reference
from ..ops.clamped.reference import clamped_swiglu
from . import numbers
from .algebra import symbol
from .attributes import Reader, Reads
from .conditions import DTYPES
from .formulas import Gate, Path, Refusal
from .meanings import OPERATIONS, RESHAPES, ROW_OPERATIONS, expression_of, gelu, silu
from .routes import CLASS, FUNCTION
from .tracer import CASTS, Node, Tracer, cuts_beyond

_FIRST, _SECOND, _EVEN, _ODD = "first half", "second half", "even elements", "odd elements"
_OPERATORS = {
    (silu(symbol(_FIRST)) * symbol(_SECOND)).key(): "silu_and_mul",
    (symbol(_FIRST) * silu(symbol(_SECOND))).key(): "mul_and_silu",
    (gelu(symbol(_FIRST)) * symbol(_SECOND)).key(): "gelu_and_mul",
    (gelu(symbol(_FIRST), "tanh") * symbol(_SECOND)).key(): "gelu_tanh_and_mul",
}
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
# Two widths, so that a slice at a fixed position is not taken for a half.
_SHAPES = ((5, 24), (3, 14))
_SPLITS = ("chunk", "split", "tensor_split", "narrow", "__getitem__")
_TRAINING: Path = ("training",)


def match_gate(module: nn.Module, method: FunctionType, activations: Mapping[str, str]) -> Gate:
    """What `method(module, x)` computes. `activations` gives the operator of each submodule that has one."""
    reads = Reads()
    reads.code.require_pure((FUNCTION, method), (CLASS, type(module)))
    known = {name: operator for name, operator in activations.items() if operator in _ACTIVATIONS}

    def run(x: Tensor, training: bool) -> Any:
        children: dict[Path, Any] = {(name,): _ACTIVATIONS[operator] for name, operator in known.items()}
        return method(Reader(module, reads, {}, children | {_TRAINING: training}).stand_in(), x)

    found = {_identify(run, *case) for case in product(_SHAPES, DTYPES, (False, True))}
    if len(found) > 1:
        raise Refusal("what it computes depends on the mode, the dtype or the input's shape")
    [(operator, options)] = found
    scale = torch.tensor([[0.05], [1.0], [4.0], [50.0]], dtype=torch.float32)
    x = numbers.sample((4, 24), torch.float32, seed=0, scale=scale)
    function = clamped_swiglu if operator == "clamped_swiglu" else getattr(reference, operator)
    expected = numbers.evaluate(lambda: function(x, **dict(options)), [x])
    if numbers.distance(numbers.evaluate(lambda: run(x, False), [x]), expected) > 1:
        raise Refusal(f"its values or gradients differ from {operator}'s")
    return Gate(
        operator=operator,
        options=dict(options),
        activations=tuple(item for item in known.items() if item[:1] in reads.overridden),
        **reads.facts(module, method),
    )


def _identify(
    run: Callable[[Tensor, bool], Any], shape: tuple[int, int], dtype: torch.dtype, training: bool
) -> tuple[str, tuple[tuple[str, float], ...]]:
    """The operator and its options, by one trace."""
    x = torch.ones(shape, dtype=dtype, requires_grad=True)
    tracer = _PartsTracer(x)
    with tracer:
        result = run(x, training)
    key = expression_of(tracer.node_of(result), tracer.calls, shape[-1] // 2).key()
    if any(call.operation in CASTS - {"contiguous"} for call in tracer.calls):
        raise Refusal("it sets its own precision")
    if key in _OPERATORS:
        return _OPERATORS[key], ()
    for alpha, limit in product(_factors(tracer.calls), tracer.limits):
        if key == _clamped_swiglu(alpha, limit):
            return "clamped_swiglu", (("alpha", alpha), ("limit", limit))
    raise Refusal("it matches no known formula")


def _clamped_swiglu(alpha: float, limit: float) -> Hashable:
    gate, linear = symbol(_clamped(_EVEN, None, limit)), symbol(_clamped(_ODD, -limit, limit))
    return (gate * (gate * alpha).through("sigmoid") * (linear + 1)).key()


def _factors(calls: list[Node]) -> Iterator[float]:
    yield 1.0
    for call in (call for call in calls if call.operation == "mul"):
        yield from (float(arg) for arg in call.args if isinstance(arg, (int, float)) and arg)


def _clamped(name: str, low: float | None, high: float | None) -> str:
    return f"{name} from {None if low is None else float(low)} to {None if high is None else float(high)}"


class _PartsTracer(Tracer):
    """Takes each part of the packed input, and each clamp of a part, for an input of its own."""

    def __init__(self, packed: Tensor) -> None:
        super().__init__(OPERATIONS - ROW_OPERATIONS - RESHAPES, [packed.dtype], width=None)
        self.limits: list[float] = []
        self._packed = self.add_input("whole", packed)
        rows, width = packed.shape
        self._part_shape = rows, width // 2
        self._parts = {
            ((width, 1), 0): _FIRST,
            ((width, 1), width // 2): _SECOND,
            ((width, 2), 0): _EVEN,
            ((width, 2), 1): _ODD,
        }

    def _call(
        self, func: Any, spelling: str, args: tuple[Any, ...], options: dict[str, Any], sizes: list[Any]
    ) -> Any:
        if spelling in _SPLITS and args and args[0] is self._packed:
            if cuts_beyond(spelling, args, options):
                raise Refusal("it has a fixed size")
            result = func(*args, **options)
            for part in result if isinstance(result, tuple) else (result,):
                name = self._parts.get((part.stride(), part.storage_offset()))
                is_view = part.untyped_storage().data_ptr() == self._packed.data_ptr()
                if name is None or part.shape != self._part_shape or not is_view:
                    raise Refusal("it takes a part of its input that is not a half")
                self.add_input(name, part)
            return result
        if spelling in ("clamp", "clip") and not sizes:
            return self._clamp(*args, **options)
        return super()._call(func, spelling, args, options, sizes)

    def _clamp(self, input: Tensor, min: Any = None, max: Any = None) -> Tensor:
        source = self.node_of(input)
        if source.operation != "input" or not {type(min), type(max)} <= {int, float, type(None)}:
            raise Refusal("it matches no known formula")
        self.limits += [float(max)] if max else []
        return self.add_input(_clamped(source.args[0], min, max), input.clamp(min, max))
