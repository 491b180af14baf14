"""Rotary position embedding in plain PyTorch, written as models write it. This is its definition."""

import torch
from torch import Tensor


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return rotate(q, cos, sin, interleaved), rotate(k, cos, sin, interleaved)


def rope_one(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    unsqueeze_dim: int = 1,
    interleaved: bool = False,
    alternating: bool = False,
    *,
    transposed: bool = False,
) -> Tensor:
    if alternating:
        cos, sin = (torch.stack((each, each), dim=-1).flatten(-2) for each in (cos[..., ::2], sin[..., 1::2]))
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return rotate(x, cos, sin, interleaved, transposed=transposed).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, *, transposed: bool = False) -> Tensor:
    """One tensor's rotation, or its transpose, which is its backward."""
    rotary = cos.shape[-1]
    part = x if rotary == x.shape[-1] else x[..., :rotary]
    if transposed:
        turned = part * cos - _quarter_turn(part * sin, interleaved)
    else:
        turned = part * cos + _quarter_turn(part, interleaved) * sin
    return turned if rotary == x.shape[-1] else torch.cat((turned, x[..., rotary:]), dim=-1)


def _quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).reshape(x.shape)
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)
