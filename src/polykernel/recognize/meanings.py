"""What each traceable torch call means, as an expression."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .algebra import Expression, lift, symbol
from .formulas import Refusal
from .tracer import CASTS, Node

# What torch's rms_norm uses for `eps=None`, in every dtype that has a kernel.
DEFAULT_RMS_EPS = torch.finfo(torch.float32).eps


def silu(x: Expression, inplace: bool = False) -> Expression:
    return x * x.through("sigmoid")


def gelu(x: Expression, approximate: str = "none") -> Expression:
    if approximate == "none":
        return x * 0.5 * ((x * math.sqrt(0.5)).through("erf") + 1)
    return x * 0.5 * (((x + x**3 * 0.044715) * math.sqrt(2 / math.pi)).through("tanh") + 1)


def normalized(x: Expression, eps: float, *, centered: bool, group: int | None = None) -> Expression:
    if centered:
        x = x - x.mean(group)
    return x * ((x * x).mean(group) + eps) ** -0.5


_ELEMENTWISE: dict[str, Callable[..., Expression]] = {
    "add": lambda x, y: lift(x) + y,
    "sub": lambda x, y: lift(x) - y,
    "rsub": lambda x, y: lift(y) - x,
    "mul": lambda x, y: lift(x) * y,
    "div": lambda x, y: lift(x) * lift(y) ** -1,
    "rdiv": lambda x, y: lift(y) * x**-1,
    "neg": lambda x: x * -1,
    "pow": lambda x, exponent: x ** float(exponent),
    "square": lambda x: x * x,
    "sqrt": lambda x: x**0.5,
    "rsqrt": lambda x: x**-0.5,
    "reciprocal": lambda x: x**-1,
    "tanh": lambda x: x.through("tanh"),
    "erf": lambda x: x.through("erf"),
    "sigmoid": lambda x: x.through("sigmoid"),
    "relu": lambda x, inplace=False: x.through("relu"),
    "silu": silu,
    "gelu": gelu,
}
ROW_OPERATIONS = frozenset({"mean", "sum", "var", "rms_norm", "layer_norm"})
RESHAPES = frozenset({"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten"})
OPERATIONS = ROW_OPERATIONS | RESHAPES | _ELEMENTWISE.keys()


def expression_of(output: Node, calls: Sequence[Node], width: int) -> Expression:
    """The normal form of a trace whose input's rows had `width` elements."""
    known: dict[Node, Expression] = {}

    def evaluate(value: Any) -> Any:
        if not isinstance(value, Node):
            return value
        if value not in known:
            known[value] = apply(value)
        return known[value]

    def apply(node: Node) -> Any:
        if node.operation == "input":
            return symbol(node.args[0])
        if not node.args:
            raise Refusal(f"it calls {node.operation} with unusual arguments")
        if node.operation in RESHAPES and not _regroups(node.args[0].shape, node.shape, width):
            raise Refusal("it reshapes other than by cutting rows into groups")
        if node.operation in CASTS or node.operation in RESHAPES:
            return evaluate(node.args[0])
        meaning = _ELEMENTWISE.get(node.operation)
        meaning = meaning or getattr(_RowOperations(node.args[0].shape, width), node.operation)
        args, kwargs = map(evaluate, node.args), {key: evaluate(arg) for key, arg in node.kwargs.items()}
        try:
            return meaning(*args, **kwargs)
        except TypeError:
            raise Refusal(f"it calls {node.operation} with unusual arguments") from None

    for call in calls:  # Even one whose result is dropped may have told the code a size.
        evaluate(call)
    result: Expression = evaluate(output)
    return result


def _regroups(before: Sequence[int], after: Sequence[int], width: int) -> bool:
    """Whether a reshape at most cuts each row into groups, or joins them again."""
    rows, groups = sorted((tuple(before), tuple(after)), key=len)
    return rows == groups or (
        rows == (*groups[:-2], width) and len(groups) == len(rows) + 1 and groups[-1] > 1
    )


class _RowOperations:
    """The parameters are named as torch names them."""

    def __init__(self, shape: Sequence[int], width: int) -> None:
        self._group = None if shape[-1] == width else shape[-1]
        self._width = shape[-1]
        self._last = (-1, len(shape) - 1)

    def mean(self, x: Expression, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Expression:
        dims = dim if isinstance(dim, (tuple, list)) else [dim]
        if len(dims) != 1 or dims[0] not in self._last or not keepdim:
            raise Refusal("it reduces other than over the last dimension with keepdim")
        return x.mean(self._group)

    def sum(self, x: Expression, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Expression:
        return self.mean(x, dim, keepdim) * self._width

    def var(
        self,
        x: Expression,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        correction: int = 1,
    ) -> Expression:
        if unbiased and correction:
            raise Refusal("it uses the unbiased variance")
        return self.mean((x - x.mean(self._group)) ** 2, dim, keepdim)

    def rms_norm(
        self, x: Expression, normalized_shape: Any, weight: Any = None, eps: Any = None
    ) -> Expression:
        normed = normalized(x, DEFAULT_RMS_EPS if eps is None else eps, centered=False, group=self._group)
        return self._affine(normed, normalized_shape, weight, None)

    def layer_norm(
        self, x: Expression, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Expression:
        normed = normalized(x, eps, centered=True, group=self._group)
        return self._affine(normed, normalized_shape, weight, bias)

    def _affine(self, normed: Expression, normalized_shape: Any, weight: Any, bias: Any) -> Expression:
        if len(normalized_shape) != 1:
            raise Refusal("it normalises over several dimensions")
        scaled = normed if weight is None else normed * weight
        return scaled if bias is None else scaled + bias
