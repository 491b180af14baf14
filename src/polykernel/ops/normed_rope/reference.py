"""The definition: two norms, then the rotation."""

import torch
from torch import Tensor

from ..norm.reference import rms_norm
from ..rope.reference import rope, rope_one


def rms_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting: str = "llama",
    unsqueeze_dim: int = 1,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    q, k = rms_norm(q, q_weight, eps, offset, casting), rms_norm(k, k_weight, eps, offset, casting)
    return rope(q, k, cos, sin, unsqueeze_dim, interleaved)


def joined_rms_norm_rope(
    x: Tensor,
    weight: Tensor,
    more: Tensor | None,
    more_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting: str = "llama",
    unsqueeze_dim: int = 1,
    interleaved: bool = False,
    alternating: bool = False,
) -> Tensor:
    normed = rms_norm(x, weight, eps, offset, casting)
    if more is not None:
        normed = torch.cat((normed, rms_norm(more, more_weight, eps, offset, casting)), dim=3 - unsqueeze_dim)
    return rope_one(normed, cos, sin, unsqueeze_dim, interleaved, alternating)
