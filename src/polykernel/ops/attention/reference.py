"""Attention within documents, in plain PyTorch. It holds every score of a document."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._compat.modes import in_func_transform
from ..._compat.tensors import ASSERTS_WITHOUT_READING
from .._documents import assert_valid
from .bounds import known_lengths
from .layout import Visibility, autocast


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
    return with_logsumexp(*autocast(q, k, v), cu_seqlens, Visibility(causal, window), scale)[0]


def with_logsumexp(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, sees: Visibility, scale: float | None
) -> tuple[Tensor, Tensor]:
    """The output, and the scores' logsumexp as `[heads, tokens]`."""
    tokens, scale = q.shape[0], scale_for(q, scale)
    if (lengths := known_lengths(cu_seqlens, tokens)) is not None:
        return by_document(q, k, v, lengths or [0], lengths or [0], sees, scale)
    if ASSERTS_WITHOUT_READING and not in_func_transform():  # vmap has no rule for the assertion.
        assert_valid(cu_seqlens, tokens)
    documents = (torch.arange(tokens, device=q.device)[:, None] >= cu_seqlens.to(q.device)).sum(1)
    return _attend(q, k, v, _visible(q, k, sees) & (documents[:, None] == documents), scale)


def by_document(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Sequence[int],
    keys: Sequence[int],
    sees: Visibility,
    scale: float,
) -> tuple[Tensor, Tensor]:
    documents = zip(q.split([*queries]), k.split([*keys]), v.split([*keys]), strict=True)
    results = [_attend(q, k, v, _visible(q, k, sees), scale) for q, k, v in documents]
    return torch.cat([output for output, _ in results]), torch.cat([sums for _, sums in results], 1)


def scale_for(q: Tensor, scale: float | None) -> float:
    return max(q.shape[2], 1) ** -0.5 if scale is None else scale


def _visible(q: Tensor, k: Tensor, sees: Visibility) -> Tensor:
    behind = torch.arange(q.shape[0], device=q.device)[:, None] - torch.arange(k.shape[0], device=q.device)
    visible = behind >= 0 if sees.causal else torch.ones_like(behind, dtype=torch.bool)
    return visible if sees.window is None else visible & (behind.abs() < sees.window)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    groups, wide = q.shape[1] // k.shape[1], torch.promote_types(q.dtype, torch.float32)
    k, v = (x.repeat_interleave(groups, 1).transpose(0, 1) for x in (k, v))
    scores = (((q * scale).transpose(0, 1) @ k.mT).to(wide)).masked_fill(~visible, -torch.inf)
    # As in SDPA, a query whose scores are all -inf gets zeros.
    sees_nothing = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    return (weights.to(v.dtype) @ v).transpose(0, 1).contiguous(), scores.detach().logsumexp(-1)
