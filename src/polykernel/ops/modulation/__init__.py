"""The modulated norms and gated residuals of diffusion transformers. Arithmetic is fp32.

A scale, shift or gate broadcasts to `x`. The kernels take those with one row for each sample or each token,
such as `[B, 1, D]`, `[B, T, D]` or `[D]` for `x [B, T, D]`.
"""

import torch
from torch import Tensor

from . import operators


def modulate(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    *,
    norm: str | None = None,
    eps: float = 1e-6,
    offset: float = 1.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`norm(x) * (offset + scale) + shift`. The norm is None, "layer" or "rms", and has no weight.

    The result has `dtype`, which is by default the promoted one, also under autocast.

    >>> modulate(torch.tensor([3.0, 1.0]), torch.tensor([1.0, 2.0]), torch.ones(2), norm="layer", eps=0.0)
    tensor([ 3., -2.])
    """
    return operators.modulate(x, scale, shift, norm, eps, offset, dtype)


def gated_add(residual: Tensor, gate: Tensor, x: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
    """`residual + gate * x`, in `dtype`, which is by default the promoted one."""
    return operators.gated_add(residual, gate, x, dtype)


def gated_add_modulate(
    residual: Tensor,
    gate: Tensor,
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    *,
    norm: str | None = None,
    eps: float = 1e-6,
    offset: float = 1.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`(modulate(total, scale, shift, ...), total)` in one pass, for `total = residual + gate * x`."""
    return operators.gated_add_modulate(residual, gate, x, scale, shift, norm, eps, offset, dtype)
