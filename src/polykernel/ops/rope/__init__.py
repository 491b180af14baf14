"""Rotary position embedding."""

from torch import Tensor

from . import one, operators


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, unsqueeze_dim: int = 1, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """Rotate queries and keys, as transformers' `apply_rotary_pos_emb` does.

    `cos` and `sin` are `[batch or 1, sequence, rotary]`, with one entry per rotated element. They gain an
    axis at `unsqueeze_dim`: 1 for `[batch, heads, sequence, size]`, 2 for `[batch, sequence, heads, size]`.
    Elements past `rotary` are copied. A pair is one element from each half of the rotated part, or two
    neighbours if `interleaved`. `q` and `k` may have different numbers of heads.

    >>> import torch
    >>> x = torch.tensor([1.0, 2.0]).view(1, 1, 1, 2)
    >>> rope(x, x, torch.zeros(1, 1, 2), torch.ones(1, 1, 2))[0].flatten()
    tensor([-2.,  1.])
    """
    return operators.rope(q, k, cos, sin, unsqueeze_dim, interleaved)


def rope_one(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    unsqueeze_dim: int = 1,
    interleaved: bool = False,
    alternating: bool = False,
) -> Tensor:
    """As `rope` for one tensor, whose dtype the result keeps. `kernelize` uses it.

    If `alternating`, both elements of an interleaved pair take its first cosine and its second sine. The
    real view of a complex table then serves as both.
    """
    return one.rope_one(x, cos, sin, unsqueeze_dim, interleaved, alternating)
