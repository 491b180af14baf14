"""A gated or grouped RMS norm in terms of operators. Recognition confirms the very code that later runs."""

from typing import Any

import torch
from torch import Tensor

from .formulas import ComposedNorm


def compose(
    operators: Any,
    norm: ComposedNorm,
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    eps: float,
    dtype: torch.dtype,
) -> Tensor:
    """`operators` has `rms_norm` and `swiglu`, and `dtype` is the result's."""
    if gate is not None and norm.gates_input:
        # Groups add a rounding before the weight. With the product's two, that would be too many.
        x = _gated(operators, norm, x if norm.group is None else x.float(), gate)
    if norm.group is None:
        x = operators.rms_norm(x, weight, eps, offset=norm.offset, casting=_casting(x, dtype))
    else:
        x = operators.rms_norm(x.unflatten(-1, (-1, norm.group)), None, eps).flatten(-2)
        if weight is not None:
            x = x * (weight.float() + norm.offset if norm.offset else weight)
    if gate is not None and not norm.gates_input:
        x = _gated(operators, norm, x, gate)
    return x.to(dtype)


def _casting(x: Tensor, result: torch.dtype) -> str:
    """Round once, unless the result is wider than `x` and must not be rounded at the end."""
    return "gemma" if x.dtype == result else "llama"


def _gated(operators: Any, norm: ComposedNorm, x: Tensor, gate: Tensor) -> Tensor:
    if x.dtype != gate.dtype:
        x, gate = x.float(), gate.float()
    product: Tensor = operators.swiglu(gate, x) if norm.activation == "silu" else x * gate.sigmoid()
    return product
