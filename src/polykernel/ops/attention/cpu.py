"""torch's flash kernel for the CPU, on each run of documents of equal length, or each block of a window."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat import attention as aten
from .bounds import read_lengths
from .layout import WIDEST_VECTOR, WINDOW_BLOCK, Band, Visibility, batches, common_dim, readable, runs_of


def forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, sees: Visibility, scale: float
) -> tuple[Tensor, Tensor]:
    lengths, dim = read_lengths(cu_seqlens, len(q)), common_dim(q, v)
    q, k, v = (readable(x, dim) for x in (q, k, v))
    output, logsumexp = q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)
    for (queries, *results), keys, options in _calls((q, output, logsumexp.T), (k, v), lengths, sees):
        found = aten.cpu_flash_forward(queries, *keys, 0.0, **options, scale=scale)
        for result, values in zip(results, found, strict=True):
            result.copy_(values)
    return output, logsumexp


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    cu_seqlens: Tensor,
    sees: Visibility,
    scale: float,
) -> Sequence[Tensor]:
    lengths, dim = read_lengths(cu_seqlens, len(q)), common_dim(q, v)
    grad, q, k, v, output = (readable(x, dim) for x in (grad, q, k, v, output))
    # A key's gradient is a sum over the blocks that see it.
    is_summed = sees.within(max(lengths)).window is not None and max(lengths) > WINDOW_BLOCK
    d_q = q.new_empty(q.shape)
    d_k, d_v = (x.new_zeros(x.shape, dtype=torch.float32 if is_summed else x.dtype) for x in (k, v))
    calls = _calls((grad, q, output, logsumexp.T, d_q), (k, v, d_k, d_v), lengths, sees)
    for (upstream, queries, *saved, d_queries), (keys, values, d_keys, d_values), options in calls:
        found = aten.cpu_flash_backward(upstream, queries, keys, values, *saved, 0.0, **options, scale=scale)
        d_queries.copy_(found[0])
        d_keys.add_(found[1])
        d_values.add_(found[2])
    return d_q, d_k.to(k.dtype), d_v.to(v.dtype)


def _calls(
    by_query: Sequence[Tensor], by_key: Sequence[Tensor], lengths: Sequence[int], sees: Visibility
) -> Iterator[tuple[Sequence[Tensor], Sequence[Tensor], dict[str, Any]]]:
    """For each call of the kernel, its part of the tensors and its options."""
    runs, window = runs_of(lengths, lengths), sees.within(max(lengths)).window
    band = None if window is None else Band(sees.causal, window, max(lengths), by_query[0])
    for run, *parts in zip(runs, *(batches(x, runs) for x in (*by_query, *by_key)), strict=True):
        of_queries, of_keys = parts[: len(by_query)], parts[len(by_query) :]
        if band is None or sees.within(run.keys).window is None:
            zeros = by_query[0].new_zeros(1, run.keys) if run.keys < WIDEST_VECTOR else None
            yield of_queries, of_keys, {"is_causal": sees.causal, "attn_mask": zeros}
            continue
        for queries, keys, mask in band.blocks(run.keys):
            options = {"is_causal": False, "attn_mask": mask}
            yield [x[:, :, queries] for x in of_queries], [x[:, :, keys] for x in of_keys], options
