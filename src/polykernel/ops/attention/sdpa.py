"""One call of SDPA for each run of documents of equal length, on any device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.functional import scaled_dot_product_attention

from .._gradients import pull_back
from . import flash
from .bounds import read_lengths
from .layout import WIDEST_VECTOR, WINDOW_BLOCK, Band, Run, Visibility, batches, common_dim, readable, runs_of
from .reference import scale_for


def forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, sees: Visibility, scale: float
) -> tuple[Tensor, Tensor]:
    """SDPA keeps its logsumexp to itself. So zeros stand for it, and backward runs forward again."""
    logsumexp = q.new_zeros(q.shape[1], q.shape[0], dtype=torch.float32)
    return _attend(q, k, v, cu_seqlens, sees, scale), logsumexp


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
    with torch.inference_mode(False), torch.no_grad():  # Inside an operator, this brings autograd back.
        inputs = q.detach(), k.detach(), v.detach()
        return pull_back(lambda q, k, v: _attend(q, k, v, cu_seqlens, sees, scale), inputs, [True] * 3, grad)


def _attend(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, sees: Visibility, scale: float) -> Tensor:
    lengths = read_lengths(cu_seqlens, len(q))
    with torch.autocast(q.device.type, enabled=False):
        return by_document(q, k, v, lengths, lengths, sees, scale)


def by_document(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Sequence[int],
    keys: Sequence[int],
    sees: Visibility,
    scale: float | None,
) -> Tensor:
    """Differentiable, of tensors that autocast has nothing left to do for."""
    value_dim, longest = v.shape[2], max(keys, default=0)
    if not longest or not q.shape[0]:  # Zeros that stay in the graph, so that every rank has gradients.
        return q.new_zeros(*q.shape[:2], value_dim) + sum(x[:0].sum() for x in (q, k, v))
    sees, dim = sees.within(longest), 0
    if q.is_cpu and q.shape[2] != value_dim:  # SDPA would take its unfused path, which is quadratic.
        dim, scale = common_dim(q, v), scale_for(q, scale)
    q, k, v = (readable(x, dim) for x in (q, k, v))
    if (groups := q.shape[1] // k.shape[1]) > 1 and not _fuses_groups(q, v, sees):
        k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    band = None if sees.window is None else Band(sees.causal, sees.window, longest, q)
    runs = runs_of(queries, keys)
    parts = zip(runs, batches(q, runs), *(batches(x, runs, of_keys=True) for x in (k, v)), strict=True)
    outputs = [
        _of_batch(q, k, v, sees.causal, band if _is_windowed(run, sees) else None, scale).flatten(0, 1)
        for run, q, k, v in parts
    ]
    output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    if q.is_cpu and any(0 < run.keys < WIDEST_VECTOR for run in runs):
        output = output.masked_fill(q.detach().amax(2, keepdim=True).isnan(), torch.nan)
    return output if output.shape[2] == value_dim else output[..., :value_dim].contiguous()


def _is_windowed(run: Run, sees: Visibility) -> bool:
    return sees.within(run.keys).window is not None


def _fuses_groups(q: Tensor, v: Tensor, sees: Visibility) -> bool:
    """On a GPU, grouped heads that flash does not take send SDPA down its unfused path."""
    if not q.is_cuda:
        return q.is_cpu
    is_plain = sees.window is None and q.shape[2] == v.shape[2]
    return is_plain and cuda.flash_sdp_enabled() and flash.serves(q.device, q.dtype, q.shape[2])


def _of_batch(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, band: Band | None, scale: float | None
) -> Tensor:
    """From `[documents, heads, length, dim]` to `[documents, length, heads, dim]`."""
    is_grouped = q.shape[1] != k.shape[1]
    if band is None:
        output = scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=is_grouped)
        return output.transpose(1, 2)
    outputs = [
        scaled_dot_product_attention(
            queries, k[:, :, seen], v[:, :, seen], mask, scale=scale, enable_gqa=is_grouped
        ).transpose(1, 2)
        for queries, (_, seen, mask) in zip(q.split(WINDOW_BLOCK, 2), band.blocks(q.shape[2]), strict=True)
    ]
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
