"""Attention within the documents of a packed batch."""

import torch
from torch import Tensor

from .._checks import as_python, check_int, check_number, check_shape, check_tensor
from .._context import own_operator
from .layout import autocast, dtype_for_sdpa
from .operators import Options, attention


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
) -> Tensor:
    """`softmax(scale * q @ k.T) @ v` within each document, of tensors `[tokens, heads, dim]`.

    Document `i` is the tokens from `cu_seqlens[i]` up to `cu_seqlens[i + 1]`, and may be empty. `k` and `v`
    may have fewer heads, each of which serves consecutive heads of `q`, and `v` may have another dim.
    A query sees the keys of its document that are less than `window` away, and if `causal`, not after it.
    `scale` is `dim ** -0.5` by default.

    >>> q, v = torch.zeros(4, 1, 8), torch.tensor([1.0, 3.0, 5.0, 7.0]).view(4, 1, 1)
    >>> varlen_attention(q, q, v, torch.tensor([0, 3, 4]), window=2).flatten()
    tensor([1., 2., 4., 7.])
    """
    causal, window, scale = as_python(causal), as_python(window), as_python(scale)
    _check_tensors(q, k, v, cu_seqlens)
    _check_options(causal, window, scale)
    if own := own_operator("varlen_attention", (q, k, v, cu_seqlens)):
        result: Tensor = own(q, k, v, cu_seqlens, causal, window, scale)
        return result
    options = Options(causal, window, None if scale is None else float(scale))
    return attention(*autocast(q, k, v), cu_seqlens, options)[0]


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, like=q)
        if x.dim() != 3:
            raise ValueError(f"{name} must be [tokens, heads, dim]; got shape {tuple(x.shape)}")
        if x.dtype != q.dtype and dtype_for_sdpa(x) != dtype_for_sdpa(q):
            raise TypeError(f"{name} must have q's dtype, {q.dtype}; got {x.dtype}")
    (tokens, heads, dim), key_heads = q.shape, k.shape[1]
    check_shape("k", k, (tokens, key_heads, dim), "with q's tokens and dim")
    check_shape("v", v, (tokens, key_heads, v.shape[2]), "with k's tokens and heads")
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"k must have a number of heads that divides q's {heads}; got {key_heads}")
    if isinstance(cu_seqlens, Tensor) and cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"cu_seqlens must have dtype torch.int32 or torch.int64; got {cu_seqlens.dtype}")
    check_tensor("cu_seqlens", cu_seqlens, dtypes=(torch.int32, torch.int64))
    if not cu_seqlens.is_cpu and cu_seqlens.device != q.device:
        raise ValueError(f"cu_seqlens must be on q's device, {q.device}, or the CPU; got {cu_seqlens.device}")
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] < (2 if tokens else 1):
        raise ValueError(f"cu_seqlens must be [documents + 1]; got shape {tuple(cu_seqlens.shape)}")


def _check_options(causal: bool, window: int | None, scale: float | None) -> None:
    if not isinstance(causal, bool):
        raise TypeError(f"causal must be a bool; got {type(causal).__name__}")
    if window is not None:
        check_int("window", window)
        check_number("window", window, minimum=1)
    if scale is not None:
        check_number("scale", scale)
        if not 0 < scale < float("inf"):  # The kernels scale the scores after they have masked them.
            raise ValueError(f"scale must be positive and finite; got {scale}")
