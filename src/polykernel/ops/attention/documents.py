"""Attention within documents whose lengths the host knows, on torch's own kernels."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor
from torch.backends import cuda

from . import flash
from .layout import Visibility, autocast, dtype_for_sdpa
from .sdpa import by_document

__all__ = ["Documents", "Visibility", "attend", "attend_on_device", "has_flash"]

# cuDNN is faster than flash on a batch, but builds a graph for each shape. So it gets only round lengths.
_ROUND_LENGTH = 128


class Documents:
    """The lengths of consecutive runs of tokens."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.longest, self._device = lengths, max(lengths, default=0), device

    @cached_property
    def cu_seqlens(self) -> Tensor:
        bounds = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device="cpu")
        return bounds.to(self._device, non_blocking=True)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Documents,
    keys: Documents,
    sees: Visibility,
    scale: float | None,
) -> Tensor:
    """Of `[tokens, heads, dim]`. Unless all keys are seen, `queries is keys`."""
    q, k, v = autocast(q, k, v)
    sees, lengths = sees.within(keys.longest), {*queries.lengths, *keys.lengths}
    suits_cudnn = sees.window is None and len(lengths) == 1 and keys.longest % _ROUND_LENGTH == 0
    # Some of ROCm's kernels give NaN for an empty document.
    suits_flash = 0 < len(keys.lengths) <= flash.MOST_DOCUMENTS and 0 not in lengths
    if suits_flash and not suits_cudnn and has_flash(q, k, v):
        bounds = flash.Bounds(queries.cu_seqlens, keys.cu_seqlens, queries.longest, keys.longest)
        return flash.attend(q, k, v, bounds, sees, scale)[0]
    return by_document(q, k, v, queries.lengths, keys.lengths, sees, scale)


def attend_on_device(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, sees: Visibility, scale: float | None
) -> Tensor:
    """Where it `has_flash`. The kernel's blocks beyond a document's end return at once."""
    return flash.attend(
        *autocast(q, k, v), flash.Bounds(cu_seqlens, cu_seqlens, len(q), len(q)), sees, scale
    )[0]


def has_flash(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether one launch serves all documents."""
    if not q.is_cuda or not cuda.flash_sdp_enabled() or q.shape[-1] != v.shape[-1]:
        return False
    dtype = dtype_for_sdpa(q)
    return dtype == dtype_for_sdpa(k) == dtype_for_sdpa(v) and flash.serves(q.device, dtype, q.shape[-1])
