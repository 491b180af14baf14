"""The definition, in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..norm.reference import rms_norm
from ..rope.reference import rotate


class Rotary(NamedTuple):
    """The arguments of `rms_norm_rope` or of `rope`, with tables of `[rows or 1, width]`."""

    cos: Tensor | None
    sin: Tensor | None
    q_weight: Tensor | None
    k_weight: Tensor | None
    eps: float
    offset: float
    casting: str
    interleaved: bool


NO_ROTARY = Rotary(None, None, None, None, 0.0, 0.0, "llama", False)


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    real: Tensor | None,
    sinks: Tensor | None,
    window: int,
    scale: float,
    dtype: torch.dtype,
    rotary: Rotary,
    overlaps: bool,
) -> Tensor:
    q, k = _rotated(q, rotary.q_weight, rotary), _rotated(k, rotary.k_weight, rotary)
    capacity = keys.shape[2]
    for cache, new in ((keys, k), (values, v)):
        cache.index_copy_(2, position % capacity, new[:, :, None].to(cache.dtype))
    ages = (position - torch.arange(capacity, device=q.device)) % capacity
    is_filled = (ages <= position) & (ages < (window or capacity))
    sees = (
        is_filled[None]
        if real is None
        else is_filled & ((real[:, (position - ages).clamp(min=0)] != 0) | (ages == 0))
    )
    # A slot that was never written may hold NaN.
    keys, values = (torch.where(is_filled[:, None], each, 0).to(dtype) for each in (keys, values))
    groups, mask = q.to(dtype).unflatten(1, (keys.shape[1], -1)), sees[:, None, None]
    if sinks is not None:
        keys, values = (functional.pad(each, (0, 0, 0, 1)) for each in (keys, values))
        scores = torch.where(mask, 0.0, -torch.inf).to(dtype).expand(*groups.shape[:3], -1)
        mask = torch.cat((scores, sinks.to(dtype).view(-1, groups.shape[2], 1).expand(len(q), -1, -1, -1)), 3)
    return functional.scaled_dot_product_attention(groups, keys, values, mask, scale=scale).flatten(1, 2)


def _rotated(x: Tensor, weight: Tensor | None, rotary: Rotary) -> Tensor:
    x = x if weight is None else rms_norm(x, weight, rotary.eps, rotary.offset, rotary.casting)
    if rotary.cos is None or rotary.sin is None:
        return x
    return rotate(x, rotary.cos[:, None], rotary.sin[:, None], rotary.interleaved)
