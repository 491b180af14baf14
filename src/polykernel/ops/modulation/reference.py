"""Modulation in plain PyTorch, written as models write it. This is its definition."""

from functools import reduce

import torch
from torch import Tensor

from .._gradients import pull_back
from ..norm.reference import layer_norm, rms_norm


def promoted(*tensors: Tensor | None) -> torch.dtype:
    return reduce(torch.promote_types, [each.dtype for each in tensors if each is not None])


def modulate(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    norm: str | None = None,
    eps: float = 1e-6,
    offset: float = 1.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    dtype = dtype or promoted(x, scale, shift)
    x = x.to(torch.promote_types(promoted(x, scale, shift), dtype))
    if norm is not None:
        x = (layer_norm if norm == "layer" else rms_norm)(x, eps=eps)
    x = x * (offset + scale if offset else scale)
    return (x if shift is None else x + shift).to(dtype)


def gated_add(residual: Tensor, gate: Tensor, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    total = residual + gate * x
    return total.to(dtype or total.dtype)


def gated_add_modulate(
    residual: Tensor,
    gate: Tensor,
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    norm: str | None = None,
    eps: float = 1e-6,
    offset: float = 1.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    total = gated_add(residual, gate, x)
    return modulate(total, scale, shift, norm, eps, offset, dtype), total


def gradients(
    grad: Tensor | None,
    grad_total: Tensor | None,
    total: Tensor | None,
    scale: Tensor | None,
    gate: Tensor | None,
    branch: Tensor | None,
    total_dtype: torch.dtype | None,
    branch_dtype: torch.dtype | None,
    needs_scale: bool,
    needs_shift: bool,
    norm: str | None,
    eps: float,
    offset: float,
) -> list[Tensor]:
    """As `operators.modulate_backward`."""
    d_total, d_vectors = grad_total, []
    if grad is not None and scale is not None:
        dtype = grad.dtype
        inputs = torch.zeros_like(grad) if total is None else total, scale
        own, d_scale = pull_back(
            lambda x, scale: modulate(x, scale, None, norm, eps, offset, dtype), inputs, (True, True), grad
        )
        d_total = own if d_total is None else own + d_total
        d_shift = grad.to(promoted(grad, scale), copy=True).sum_to_size(scale.shape).to(scale.dtype)
        d_vectors = [d_scale] * needs_scale + [d_shift] * needs_shift
    assert d_total is not None
    found = [d_total.to(total_dtype)] if total_dtype else []
    if gate is not None and branch_dtype:
        found.append((d_total * gate).to(branch_dtype))
    if gate is not None and branch is not None:
        found.append((d_total.to(promoted(d_total, gate)) * branch).sum_to_size(gate.shape).to(gate.dtype))
    return found + d_vectors
