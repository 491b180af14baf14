"""The definition, in plain PyTorch."""

from typing import Any, NamedTuple

from torch import Tensor

from ..matvec.reference import GATES
from ..moe.reference import grouped_matmul


class Arguments(NamedTuple):
    """Of `expert_matvec`. A plan or a traced program has its own stand-ins for the tensors."""

    x: Any
    weight: Any
    scales: Any
    bias: Any
    experts: Any
    gates: Any = None
    residual: Any = None
    gate: str = ""
    overlaps: bool = False


def expert_matvec(*args: Any) -> Tensor:
    x, weight, scales, bias, experts, gates, residual, gate, _ = args

    def activation(rows: Tensor) -> Tensor:
        first, second = rows.chunk(2, -1)
        return GATES[gate](first) * second

    x = x if len(x) == len(experts) else x.unflatten(0, experts.shape)
    result = grouped_matmul(
        x, weight, experts, gates, bias=bias, scales=scales, activation=activation if gate else None
    ).flatten(0, -2)
    return result if residual is None else result + residual
