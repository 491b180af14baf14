"""Records the torch calls that code makes, and stops it before any call that is not on a short list."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .conditions import SampleError
from .formulas import RAISED, Refusal
from .sizes import Size, plain

CASTS = frozenset({"to", "type", "type_as", "float", "half", "bfloat16", "contiguous", "clone"})
_ALIASES = {
    "multiply": "mul",
    "divide": "div",
    "truediv": "div",
    "rtruediv": "rdiv",
    "radd": "add",
    "rmul": "mul",
}
_IN_PLACE_OPERATORS = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}
_SIZE_QUERIES = {"shape", "size", "dim", "ndim", "numel"}
_VALUE_QUERIES = {"bool", "item", "tolist", "any", "all", "isnan", "isinf", "isfinite"}
# The calls that a GPU's autocast runs in fp32.
_AUTOCAST_TO_FP32 = {"pow", "square", "rsqrt", "reciprocal", "rdiv", "sum", "layer_norm", "rms_norm"}


@dataclass(eq=False)
class Node:
    """A call, with nodes in place of its tensors; or an input, whose `operation` is "input"."""

    operation: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    widens: bool = False
    shape: tuple[int, ...] = ()  # Of the result.


class Tracer(TorchFunctionMode):
    """`width` is the size of the last dimension, where calls with any other size will not be replaced.

    `fixed_ranks` says the same of the tensors' numbers of dimensions.
    """

    def __init__(
        self,
        operations: Collection[str],
        dtypes: Collection[torch.dtype],
        width: int | None,
        fixed_ranks: bool = False,
    ) -> None:
        super().__init__()
        self.calls: list[Node] = []
        # The largest integer argument that was not computed from a size.
        self.largest_fixed_integer = 0
        self.read_sizes = False
        self._operations = operations
        self._dtypes = {*dtypes, torch.float32}
        self._width, self._fixed_ranks = width, fixed_ranks
        self._nodes: dict[int, tuple[Tensor, Node]] = {}  # Holding the tensor keeps its id from being reused.

    def add_input(self, name: str, tensor: Tensor) -> Tensor:
        self._nodes[id(tensor)] = tensor, Node("input", (name,), shape=tensor.shape)
        return tensor

    def node_of(self, value: object) -> Node:
        if id(value) not in self._nodes:
            what = (
                "a tensor made by untraced code" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            )
            raise Refusal(f"its result involves {what}")
        return self._nodes[id(value)][1]

    def __enter__(self) -> "Tracer":
        RAISED.latest = None
        super().__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        # Code that catches what stopped it has taken another way than it would on other inputs.
        refusal, RAISED.latest = RAISED.latest, None
        if refusal is not None:
            raise refusal

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        try:
            return self._call(func, args, kwargs)
        except Exception as error:
            raise SampleError.of(error) from error

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> Any:
        spelling = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        args = _map(self._plain, args)
        options = {key: _map(self._plain, value) for key, value in (kwargs or {}).items()}
        if spelling in ("dtype", "is_floating_point"):
            return func(*args, **options)
        if spelling in _SIZE_QUERIES:
            self.read_sizes = True
            return self._size(spelling, func(*args, **options), args, options)
        node = self._admit(spelling, args, options)
        result = func(*args, **options)
        for tensor in result if isinstance(result, (tuple, list)) else (result,):
            if tensor.dtype not in self._dtypes:
                raise Refusal(f"it casts to {tensor.dtype}")
            self._nodes[id(tensor)], node.shape = (tensor, node), tensor.shape
        self.calls.append(node)
        return result

    def _plain(self, value: Any) -> Any:
        if type(value) is int:
            self.largest_fixed_integer = max(self.largest_fixed_integer, abs(value))
        return plain(value)

    def _admit(self, spelling: str, args: tuple[Any, ...], options: dict[str, Any]) -> Node:
        in_place = spelling in _IN_PLACE_OPERATORS or (spelling.endswith("_") and not spelling.endswith("__"))
        name = spelling.strip("_")[spelling in _IN_PLACE_OPERATORS :]
        name = _ALIASES.get(name, name)
        if name in _VALUE_QUERIES:
            raise Refusal("what it computes depends on the input's values")
        if name == "set_grad_enabled" or not torch.is_grad_enabled():
            raise Refusal("it has a gradient of its own")
        if name not in self._operations and name not in CASTS:
            raise Refusal(f"it uses {spelling.strip('_')}")
        sources: list[Node] = []

        def trace(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            sources.append(self.node_of(value))
            return sources[-1]

        node = Node(name, _map(trace, args), {key: _map(trace, value) for key, value in options.items()})
        # Only a result of arithmetic is sure not to share its memory with an input.
        overwrites = in_place and sources[0].operation not in ("add", "sub", "mul", "div", "pow", "mean")
        if overwrites or options.get("inplace") or options.get("out") is not None:
            raise Refusal("it works in place")
        if name in CASTS and any(isinstance(arg, (str, torch.device)) for arg in (*args, *options.values())):
            raise Refusal("it moves a tensor to a fixed device")
        sets_dtype = name in CASTS - {"contiguous", "clone"}
        node.widens = name in _AUTOCAST_TO_FP32 or any(source.widens for source in sources[sets_dtype:])
        return node

    def _size(self, query: str, answer: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if query in ("dim", "ndim", "numel"):
            return answer if self._fixed_ranks and query != "numel" else Size(answer)
        *leading, last = args[0].shape
        shape = (*map(Size, leading), last if self._width is not None else Size(last))
        return shape if isinstance(answer, tuple) else shape[options.get("dim", args[-1])]


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)(_map(function, item) for item in value)
    if isinstance(value, slice):
        return slice(*_map(function, (value.start, value.stop, value.step)))
    return function(value)
