"""Attention under one dense mask, and from it a stand-in for CUDA's flash kernel."""

from contextlib import contextmanager

import torch

from polykernel.ops.attention import documents, flash, operators


def dense_attention(q, k, v, cu_queries, cu_keys, causal=True, window=None, scale=None):
    """The output and the logsumexp, on the CPU."""
    reach = len(k) if window is None else window - 1
    return _banded(q, k, v, cu_queries, cu_keys, reach, 0 if causal else reach, scale)


def _banded(q, k, v, cu_queries, cu_keys, left, right, scale):
    seen = torch.zeros(len(q), len(k), dtype=torch.bool)
    rows, columns = cu_queries.tolist(), cu_keys.tolist()
    for index in range(len(rows) - 1):
        document = seen[rows[index] : rows[index + 1], columns[index] : columns[index + 1]]
        document.fill_(True).tril_(min(right, len(k))).triu_(-min(left, len(q)))
    heads = torch.arange(q.shape[1]) * k.shape[1] // q.shape[1]
    scores = torch.einsum("qhd,khd->hqk", q, k[:, heads]) * (scale or q.shape[2] ** -0.5)
    weights = scores.exp() * seen
    sums = weights.sum(2, keepdim=True)
    return torch.einsum("hqk,khd->qhd", weights / sums.clamp(min=1e-100), v[:, heads]), sums[..., 0].log()


def _kernel(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, scale, left, right):
    """It refuses what torch's `mha_varlen_fwd` and `mha_varlen_bwd` refuse or misread."""
    for x in (q, k, v):
        assert x.dtype == q.dtype and x.dtype in (torch.float16, torch.bfloat16)
        assert x.shape[2] == q.shape[2] and x.shape[2] % 8 == 0 and x.stride(2) == 1
        assert x.stride(0) % 8 == x.stride(1) % 8 == x.storage_offset() % 8 == 0
    for cu_seqlens, most in ((cu_q, max_q), (cu_k, max_k)):
        assert cu_seqlens.dtype == torch.int32 and cu_seqlens.is_contiguous()
        assert cu_seqlens.diff().max() <= most
    assert dropout == 0 and max(left or 0, right or 0) < 2**31
    assert max_q > 1 or len(cu_q) - 1 == len(q)
    left, right = (len(q) + len(k) if side is None else side for side in (left, right))
    return lambda *wide: _banded(*wide, cu_q, cu_k, left, 0 if causal else right, scale)


def _forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, scale=None, **window):
    sides = window.get("window_size_left"), window.get("window_size_right")
    kernel = _kernel(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, scale, *sides)
    output, logsumexp = kernel(q.double(), k.double(), v.double())
    seeds = (torch.zeros(shape, dtype=torch.uint64) for shape in ((2,), ()))
    return torch.empty_like(q).copy_(output), logsumexp.float().contiguous(), *seeds, q.new_empty(0)


def _backward(grad, q, k, v, output, logsumexp, *args, scale=None, **window):
    sides = window.get("window_size_left"), window.get("window_size_right")
    kernel = _kernel(q, k, v, *args[:6], scale, *sides)
    with torch.inference_mode(False), torch.enable_grad():
        wide = [torch.nn.Parameter(x.double()) for x in (q, k, v)]
        exact = kernel(*wide)
        gradients = torch.autograd.grad(exact[0], wide, grad.double())
    assert torch.equal(output, exact[0].to(q.dtype)) and torch.equal(logsumexp, exact[1].float())
    return tuple(torch.empty_like(x).copy_(d_x) for x, d_x in zip((q, k, v), gradients, strict=True))


@contextmanager
def flash_on_the_cpu(monkeypatch):
    """CPU tensors take CUDA's way, through torch's own schemas and derivative for the kernel."""

    def has_flash(q, k, v):
        return q.shape[2] == v.shape[2] and flash.serves(q.device, q.dtype, q.shape[2])

    def readable(x, dim=0):
        """A meta tensor gets a GPU's layout."""
        like = torch.empty(x.untyped_storage().nbytes() // x.element_size(), device="meta", dtype=x.dtype)
        like = like.as_strided(x.shape, x.stride(), x.storage_offset())
        if (found := laid_out(like, dim)) is like:
            return x
        widened = torch.nn.functional.pad(x, (0, found.shape[2] - x.shape[2]))
        return x.new_empty_strided(found.shape, found.stride()).copy_(widened)

    laid_out, common_dim = flash.readable, flash.common_dim
    monkeypatch.setattr(flash, "readable", readable)
    monkeypatch.setattr(flash, "common_dim", lambda q, v: common_dim(q.to("meta"), v))
    monkeypatch.setattr(operators, "kernels_for", lambda *_: flash)
    monkeypatch.setattr(documents, "has_flash", has_flash)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        try:
            yield
        finally:
            flash.serves.cache_clear()
