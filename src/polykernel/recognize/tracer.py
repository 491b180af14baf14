"""Records the torch calls that code makes, and stops it before any call that is not on a short list."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._compat.introspection import TENSOR_HOOKS
from .conditions import SampleError, call_quietly
from .formulas import RAISED, Refusal
from .sizes import DEPENDS_ON_SHAPE, Size, is_symbolic, may_scale, overshoots, plain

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
_COMPUTE_WITH_NUMBERS = {"add", "sub", "rsub", "mul", "div", "rdiv", "pow", "rms_norm", "layer_norm"}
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


class Sample(Tensor):
    """The class of tensors while they are traced. A layer's own may have attributes that these lack."""

    # As for a parameter, operators take no notice of the class.
    __torch_function__ = torch.nn.Parameter.__torch_function__  # type: ignore[assignment]

    def __getattr__(self, name: str) -> NoReturn:
        raise Refusal(f"it looks for the attribute {name} on a tensor")

    def __setattr__(self, name: str, value: object) -> None:
        if name != TENSOR_HOOKS:
            raise Refusal(f"it assigns to the attribute {name} of a tensor")
        super().__setattr__(name, value)

    def __hash__(self) -> int:
        raise Refusal("it tests the identity of objects, which may differ from call to call")


class Watcher(TorchFunctionMode):
    """Keeps from the code all that differs between samples and real tensors, but for their dtypes.

    `width` is the size of the last dimension, where calls with any other size will not be replaced.
    `fixed_ranks` says the same of the tensors' numbers of dimensions.
    """

    def __init__(self, width: int | None, fixed_ranks: bool = False) -> None:
        super().__init__()
        # The largest integer argument that was not computed from a size.
        self.largest_fixed_integer = 0
        self.read_sizes = False
        self._width, self._fixed_ranks = width, fixed_ranks
        self._classes: dict[int, tuple[Tensor, type]] = {}  # Holding a tensor keeps its id from being reused.

    def watch(self, tensor: Tensor) -> Tensor:
        self._classes.setdefault(id(tensor), (tensor, type(tensor)))
        object.__setattr__(tensor, "__class__", Sample)
        return tensor

    def __enter__(self) -> Any:
        RAISED.latest = None
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        for tensor, cls in self._classes.values():
            object.__setattr__(tensor, "__class__", cls)
        # Code that catches what stopped it has taken another way than it would on other inputs.
        if RAISED.latest is not None:
            raise RAISED.latest[0](RAISED.latest[1])

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        try:
            spelling = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
            sizes = [leaf for leaf in leaves((args, [*(kwargs or {}).values()])) if is_symbolic(leaf)]
            args = _map(self._plain, args)
            options = {key: _map(self._plain, value) for key, value in (kwargs or {}).items()}
            if spelling in ("dtype", "is_floating_point"):
                return func(*args, **options)
            if spelling in _SIZE_QUERIES:
                self.read_sizes = True
                return self._size(spelling, func(*args, **options), args, options)
            return self._call(func, spelling, args, options, sizes)
        except Exception as error:
            raise SampleError.of(error) from error

    def _call(
        self, func: Any, spelling: str, args: tuple[Any, ...], options: dict[str, Any], sizes: list[Any]
    ) -> Any:
        """`sizes` are those of the arguments that were computed from sizes."""
        raise NotImplementedError

    def _plain(self, value: Any) -> Any:
        if type(value) is int:
            self.largest_fixed_integer = max(self.largest_fixed_integer, abs(value))
        return plain(value)

    def _size(self, query: str, answer: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if query in ("dim", "ndim", "numel"):
            return answer if self._fixed_ranks and query != "numel" else Size(answer)
        *leading, last = args[0].shape
        shape = (*map(Size, leading), last if self._width is not None else Size(last, of_width=True))
        return shape if isinstance(answer, tuple) else shape[options.get("dim", args[-1])]


class Tracer(Watcher):
    def __init__(
        self,
        operations: Collection[str],
        dtypes: Collection[torch.dtype],
        width: int | None,
        fixed_ranks: bool = False,
    ) -> None:
        super().__init__(width, fixed_ranks)
        self.calls: list[Node] = []
        self._operations = operations
        self._dtypes = {*dtypes, torch.float32}
        self._nodes: dict[int, Node] = {}

    def add_input(self, name: str, tensor: Tensor) -> Tensor:
        self._nodes[id(tensor)] = Node("input", (name,), shape=tensor.shape)
        return self.watch(tensor)

    def node_of(self, value: object) -> Node:
        if id(value) not in self._nodes:
            is_tensor = isinstance(value, Tensor)
            what = "a tensor made by untraced code" if is_tensor else f"a {type(value).__name__}"
            raise Refusal(f"its result involves {what}")
        return self._nodes[id(value)]

    def _call(
        self, func: Any, spelling: str, args: tuple[Any, ...], options: dict[str, Any], sizes: list[Any]
    ) -> Any:
        node = self._admit(spelling, args, options)
        if node.operation in _COMPUTE_WITH_NUMBERS and not all(map(may_scale, sizes)):
            raise Refusal(DEPENDS_ON_SHAPE)
        if sizes and cuts_beyond(spelling, args, options):
            raise SampleError(DEPENDS_ON_SHAPE)
        result = call_quietly(func, args, options)
        for tensor in result if isinstance(result, (tuple, list)) else (result,):
            if tensor.dtype not in self._dtypes:
                raise Refusal(f"it casts to {tensor.dtype}")
            self._nodes[id(self.watch(tensor))], node.shape = node, tensor.shape
        self.calls.append(node)
        return result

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


def cuts_beyond(spelling: str, args: tuple[Any, ...], options: Mapping[str, Any]) -> bool:
    is_cut = spelling in ("split", "__getitem__")
    return is_cut and overshoots(spelling, args[0].shape, (*args[1:], *options.values()))


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    _map(found.append, value)
    return found


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)(_map(function, item) for item in value)
    if isinstance(value, slice):
        return slice(*_map(function, (value.start, value.stop, value.step)))
    return function(value)
