"""Attention within documents whose lengths the host knows, on torch's own kernels."""

from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.functional import scaled_dot_product_attention

from ..._compat.attention import flash_forward
from ..._compat.subclasses import isolated
from .._context import autocast_dtype

# Queries in one call of SDPA, where a window needs a mask.
_WINDOW_BLOCK = 256
# cuDNN is faster than flash on a batch, but builds a graph for each shape. So it gets only round lengths.
_ROUND_LENGTH = 128


class Visibility(NamedTuple):
    """Which keys of its document a query sees: with a `window`, those less than that far away."""

    causal: bool
    window: int | None = None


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
    """Of `[tokens, heads, dim]`. No document is empty, and unless all keys are seen, `queries is keys`."""
    if sees.window is not None and sees.window >= keys.longest:
        sees = Visibility(sees.causal)
    is_batch = sees.window is None and len({*queries.lengths, *keys.lengths}) == 1
    if q.is_cuda and not (is_batch and keys.longest % _ROUND_LENGTH == 0) and has_flash(q, k, v):
        bounds = queries.cu_seqlens, keys.cu_seqlens, queries.longest, keys.longest
        return flash(*_autocast(q, k, v), *bounds, sees, scale)[0]
    return by_document(q, k, v, queries.lengths, keys.lengths, sees, scale)


def has_flash(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether one launch serves all documents."""
    if not q.is_cuda or flash_forward is None or not cuda.flash_sdp_enabled() or q.shape[-1] != v.shape[-1]:
        return False
    dtype = autocast_dtype(q) if q.dtype != torch.float64 else None
    is_one_dtype = dtype is not None or q.dtype == k.dtype == v.dtype
    return is_one_dtype and _flash_agrees(q.device, dtype or q.dtype, q.shape[-1])


def flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_queries: Tensor,
    cu_keys: Tensor,
    most_queries: int,
    most_keys: int,
    sees: Visibility,
    scale: float | None,
) -> tuple[Tensor, ...]:
    """The output, and then what backward needs."""
    left = None if sees.window is None else sees.window - 1
    right = 0 if sees.causal and left is not None else left
    tensors = *map(_aligned, (q, k, v)), cu_queries, cu_keys
    options = {"scale": scale, "window_size_left": left, "window_size_right": right}
    return flash_forward(*tensors, most_queries, most_keys, 0.0, sees.causal, False, **options)  # type: ignore[no-any-return]


def by_document(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Sequence[int],
    keys: Sequence[int],
    sees: Visibility,
    scale: float | None,
) -> Tensor:
    """One call of SDPA for each run of documents of equal length."""
    runs = [(len([*run]), *lengths) for lengths, run in groupby(zip(queries, keys, strict=True))]
    sizes = [[run[0] * run[side] for run in runs] for side in (1, 2, 2)]
    splits = (x.split(each) if len(each) > 1 else (x,) for x, each in zip((q, k, v), sizes, strict=True))
    outputs = []
    for (count, *_), *parts in zip(runs, *splits, strict=True):
        batch = [x.unflatten(0, (count, -1)).transpose(1, 2) for x in parts]
        outputs.append(_of_batch(batch[0], batch[1], batch[2], sees, scale).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _of_batch(q: Tensor, k: Tensor, v: Tensor, sees: Visibility, scale: float | None) -> Tensor:
    is_windowed, groups = sees.window is not None and sees.window < k.shape[2], q.shape[1] // k.shape[1]
    if groups > 1 and not q.is_cpu and (is_windowed or not has_flash(q, k, v)):
        # With grouped heads, SDPA would take its unfused path.
        k, v, groups = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1), 1
    if not is_windowed:
        return scaled_dot_product_attention(
            q, k, v, is_causal=sees.causal, scale=scale, enable_gqa=groups > 1
        )
    blocks = zip(q.split(_WINDOW_BLOCK, 2), _bands(q.shape[2], sees, q.device), strict=True)
    outputs = [
        scaled_dot_product_attention(
            block, k[:, :, seen], v[:, :, seen], mask, scale=scale, enable_gqa=groups > 1
        )
        for block, (seen, mask) in blocks
    ]
    return torch.cat(outputs, 2)


def _bands(length: int, sees: Visibility, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """For each block of queries, the keys that any of them sees, and the mask over those."""
    assert sees.window is not None
    behind, ahead = sees.window - 1, 0 if sees.causal else sees.window - 1
    for start in range(0, length, _WINDOW_BLOCK):
        end = min(start + _WINDOW_BLOCK, length)
        first, last = max(start - behind, 0), min(end + ahead, length)
        mask = torch.ones(end - start, last - first, dtype=torch.bool, device=device)
        yield slice(first, last), mask.tril_(start - first + ahead).triu_(start - first - behind)


def _autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return (q, k, v) if (dtype := autocast_dtype(q)) is None else (q.to(dtype), k.to(dtype), v.to(dtype))


def _aligned(x: Tensor) -> Tensor:
    """The kernel reads 16 bytes at a time."""
    is_aligned = x.stride(2) == 1 and not (x.stride(0) % 8 or x.stride(1) % 8 or x.storage_offset() % 8)
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)


@cache
def _flash_agrees(device: torch.device, dtype: torch.dtype, dim: int) -> bool:
    """Builds of torch differ in the chips, widths, windows and grouped heads that this kernel takes."""
    if dtype not in (torch.float16, torch.bfloat16) or dim % 8 or dim > 256:
        return False
    lengths, other = (5, 1, 34), (2, 30, 8)
    cases = [(Visibility(causal, window), lengths) for causal in (True, False) for window in (None, 3)]
    generator = torch.Generator().manual_seed(0)
    # A checkpoint around the first call must not count these tensors among its own.
    with (
        isolated(),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
    ):
        *host, grad = (
            torch.randn(40, heads, dim, generator=generator, device="cpu") for heads in (4, 2, 2, 4)
        )
        q, k, v = inputs = [x.to(device, dtype).requires_grad_() for x in host]
        host = [x.requires_grad_() for x in host]
        for sees, keys in (*cases, (Visibility(False), other)):
            bounds = Documents(lengths, device).cu_seqlens, Documents(keys, device).cu_seqlens
            try:
                output = flash(q, k, v, *bounds, max(lengths), max(keys), sees, 0.5 / dim**0.5)[0]
                actual = output, *torch.autograd.grad(output, inputs, grad.to(output))
            except RuntimeError:
                return False
            output = by_document(host[0], host[1], host[2], lengths, keys, sees, 0.5 / dim**0.5)
            for ours, exact in zip(actual, (output, *torch.autograd.grad(output, host, grad)), strict=True):
                if not (ours.cpu() - exact).norm() <= 0.03 * exact.norm():
                    return False
    return True
