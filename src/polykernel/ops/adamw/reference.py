"""The definition, in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from .table import CHUNK, chunks_in


class Moments(NamedTuple):
    """Of each parameter, under their names in torch's state. The last is empty unless it is AMSGrad."""

    exp_avg: list[Tensor]
    exp_avg_sq: list[Tensor]
    max_exp_avg_sq: list[Tensor]


def adamw_step(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avg: list[Tensor],
    exp_avg_sq: list[Tensor],
    max_exp_avg_sq: list[Tensor],
    scale: Tensor | None,
    stochastic: bool,
    seed: int,
    decay: float,
    beta1: float,
    grad_weight: float,
    beta2: float,
    square_weight: float,
    correction: float,
    eps: float,
    step_size: float,
) -> None:
    """As in torch's fused AdamW, arithmetic is at least fp32, and each result is rounded once."""
    for index, param in enumerate(params):
        bits = _random_bits(param, seed) if stochastic and param.dtype == torch.bfloat16 else None
        seed += chunks_in(param.numel()) * CHUNK
        wide = torch.promote_types(param.dtype, torch.float32)
        grad = grads[index].to(wide) if scale is None else grads[index].to(wide) * scale
        mean = beta1 * exp_avg[index].to(wide) + grad_weight * grad
        square = beta2 * exp_avg_sq[index].to(wide) + square_weight * grad * grad
        exp_avg[index].copy_(_rounded(mean, bits, 8))
        exp_avg_sq[index].copy_(_rounded(square, bits, 0))
        if max_exp_avg_sq:
            square = torch.maximum(square, max_exp_avg_sq[index].to(wide))
            max_exp_avg_sq[index].copy_(_rounded(square, bits, 0))
        value = decay * param.to(wide) - step_size * mean / (square.sqrt() * correction + eps)
        param.copy_(_rounded(value, bits, 16))


def _random_bits(param: Tensor, first: int) -> Tensor:
    """A 32-bit hash of each element's number, which counts from `first` in the order of memory."""
    x = torch.arange(first, first + param.numel(), device=param.device) & 0xFFFFFFFF
    x = (x ^ x >> 16) * 0x21F0AAAD & 0xFFFFFFFF
    x = (x ^ x >> 15) * 0x735A2D97 & 0xFFFFFFFF
    return (x ^ x >> 15).as_strided(param.shape, torch.empty_like(param).stride())


def _rounded(x: Tensor, bits: Tensor | None, shift: int) -> Tensor:
    """To either neighbour in bf16, with the odds that make `x` the mean. It takes 16 of the random bits."""
    if bits is None:
        return x
    carried = x.view(torch.int32) + (bits >> shift & 0xFFFF).int()
    return torch.where(x.isnan(), x, (carried & -0x10000).view(torch.float32))


def squared_norm(tensors: list[Tensor]) -> Tensor:
    """Of all their elements, in at least fp32."""
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    if tensors[0].is_cpu:  # There `vector_norm` keeps running sums, whose error grows with the size.
        return torch.stack([x.to(wide).abs().square().sum() for x in tensors]).sum()
    return torch.stack([torch.linalg.vector_norm(x, dtype=wide) for x in tensors]).square().sum()
