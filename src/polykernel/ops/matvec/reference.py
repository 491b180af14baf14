"""The definition, in plain PyTorch."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

from torch import Tensor
from torch.nn import functional

from ..activation.reference import gelu, gelu_tanh, silu
from ..norm.reference import rms_norm

GATES: dict[str, Callable[[Tensor], Tensor]] = {"silu": silu, "gelu": gelu, "gelu_tanh": gelu_tanh}
MOST_ROWS, MOST_WEIGHTS = 16, 3


def matvec(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    residual: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    offset: float,
    casting: str,
    gate: str,
    overlaps: bool,
) -> list[Tensor]:
    x = x if norm_weight is None else rms_norm(x, norm_weight, eps, offset, casting)
    results = [
        functional.linear(x, weight.to(x.dtype), bias) for weight, bias in zip_longest(weights, biases)
    ]
    results = [GATES[gate](results[0]) * results[1]] if gate else results
    return results if residual is None else [results[0] + residual]
