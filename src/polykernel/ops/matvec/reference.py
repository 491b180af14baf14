"""The definition, in plain PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..activation.reference import gelu, gelu_tanh, silu
from ..nf4.reference import nf4_dequantize
from ..norm.reference import rms_norm

GATES: dict[str, Callable[[Tensor], Tensor]] = {"silu": silu, "gelu": gelu, "gelu_tanh": gelu_tanh}
MOST_ROWS, MOST_WEIGHTS, MOST_RANK, BLOCKS = 16, 3, 128, (32, 64, 128)


class Norm(NamedTuple):
    """The arguments of `rms_norm`."""

    weight: Tensor | None
    eps: float
    offset: float
    casting: str


NO_NORM = Norm(None, 0.0, 0.0, "llama")


class Arguments(NamedTuple):
    """Of `matvec`. A plan or a traced program has its own stand-ins for the tensors."""

    x: Any
    weights: Sequence[Any]
    dtype: torch.dtype
    result_dtype: torch.dtype
    biases: Sequence[Any] = ()
    residual: Any = None
    norm: Any = NO_NORM
    gate: str = ""
    downs: Sequence[Any] = ()
    ups: Sequence[Any] = ()
    scalings: Sequence[float] = ()
    table: Any = None
    scales: Sequence[Any] = ()
    block: int = 0
    overlaps: bool = False

    def scales_of(self, index: int) -> list[Any]:
        """As `nf4_dequantize` takes them."""
        count = len(self.scales) // len(self.weights)
        return [*self.scales[index * count : (index + 1) * count], *[None] * (4 - count)]


def matvec(*args: Any) -> list[Tensor]:
    call, results = Arguments(*args), []
    x = call.x if call.norm.weight is None else rms_norm(call.x, *call.norm)
    for index, weight in enumerate(call.weights):
        if call.table is not None:
            layout: tuple[Any, ...] = len(weight), x.shape[1], call.block, call.dtype
            weight = nf4_dequantize(weight, call.table, *call.scales_of(index), *layout)
        bias = call.biases[index].to(call.dtype) if call.biases else None
        y = functional.linear(x.to(call.dtype), weight.to(call.dtype), bias)
        if call.downs and (down := call.downs[index]) is not None:
            narrow = functional.linear(x.to(down.dtype), down)
            y = y + functional.linear(narrow, call.ups[index]) * call.scalings[index]
        results.append(y.to(call.result_dtype))
    results = [GATES[call.gate](results[0]) * results[1]] if call.gate else results
    return results if call.residual is None else [results[0] + call.residual]
