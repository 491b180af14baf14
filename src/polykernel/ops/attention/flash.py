"""torch's flash kernel for CUDA, which takes all documents in one launch."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import Parameter

from ..._compat import attention as aten
from ..._compat import subclasses
from ..._compat.autograd import may_hook_saved_tensors
from .._documents import assert_valid
from . import reference
from .bounds import read_lengths
from .layout import Visibility, common_dim, readable

MOST_DOCUMENTS = 65535  # They are the second axis of the kernel's grid.
_WIDEST_HEAD = 256


class Bounds(NamedTuple):
    """`cu_seqlens` in int32 on the device, and lengths that no document exceeds."""

    queries: Tensor
    keys: Tensor
    most_queries: int
    most_keys: int


def forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, sees: Visibility, scale: float
) -> tuple[Tensor, Tensor]:
    if not cu_seqlens.is_cpu:
        assert_valid(cu_seqlens, len(q))
    dim = common_dim(q, v)
    return attend(readable(q, dim), readable(k, dim), readable(v, dim), _bounds(cu_seqlens, q), sees, scale)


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
    tensors = [readable(x, common_dim(q, v)) for x in (grad, q, k, v, output)]
    bounds, options = _arguments(_bounds(cu_seqlens, q), sees, scale)
    seed = q.new_empty(2, dtype=torch.uint64)  # Only dropout reads it.
    return aten.flash_backward(*tensors, logsumexp, *bounds, seed, seed, **options)  # type: ignore[no-any-return]


def attend(
    q: Tensor, k: Tensor, v: Tensor, bounds: Bounds, sees: Visibility, scale: float | None
) -> tuple[Tensor, Tensor]:
    """The output, which is differentiable, and the logsumexp."""
    arguments, options = _arguments(bounds, sees, scale)
    output, logsumexp, *_ = aten.flash_forward(*map(readable, (q, k, v)), *arguments, False, **options)
    return output, logsumexp


def _bounds(cu_seqlens: Tensor, q: Tensor) -> Bounds:
    """On the device, the longest length would take a wait. Blocks beyond a document's end return at once."""
    longest = max(read_lengths(cu_seqlens, len(q))) if cu_seqlens.is_cpu else len(q)
    if cu_seqlens.is_pinned():  # The copy would read it later, when the caller may have refilled it.
        cu_seqlens = cu_seqlens.clone()
    on_device = cu_seqlens.to(q.device, torch.int32, non_blocking=True).contiguous()
    return Bounds(on_device, on_device, longest, longest)


def _arguments(
    bounds: Bounds, sees: Visibility, scale: float | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Those that both passes take."""
    window = sees.within(bounds.most_keys).window
    left = None if window is None else window - 1
    right = 0 if sees.causal and left is not None else left
    # At 1, the kernel regroups the heads as for decoding, and takes every document to have a query.
    bounds = bounds._replace(most_queries=max(bounds.most_queries, 2))
    return (*bounds, 0.0, sees.causal), {"scale": scale, "window_size_left": left, "window_size_right": right}


@cache
def serves(device: torch.device, dtype: torch.dtype, dim: int) -> bool:
    """Builds of torch differ in the chips, widths, windows and grouped heads that this kernel takes."""
    if not (aten.HAS_FLASH and subclasses.CAN_ISOLATE):
        return False
    if dtype not in (torch.float16, torch.bfloat16) or dim % 8 or dim > _WIDEST_HEAD:
        return False
    queries, other = (5, 1, 34), (2, 30, 8)
    cases = [(Visibility(causal, window), queries) for causal in (True, False) for window in (None, 3)]
    # A checkpoint around the first call must not count these tensors among its own.
    hooks = saved_tensors_hooks(Tensor.detach, Tensor.detach) if may_hook_saved_tensors() else nullcontext()
    with subclasses.isolated(), torch.enable_grad(), hooks:
        cases.append((Visibility(False), other))
        return all(_agrees(device, dtype, dim, queries, keys, sees) for sees, keys in cases)


def _agrees(
    device: torch.device,
    dtype: torch.dtype,
    dim: int,
    queries: Sequence[int],
    keys: Sequence[int],
    sees: Visibility,
) -> bool:
    generator, scale = torch.Generator("cpu").manual_seed(0), 0.5 / dim**0.5
    *host, grad = (
        torch.randn(sum(queries), heads, dim, generator=generator, dtype=torch.float32, device="cpu")
        for heads in (4, 2, 2, 4)
    )
    q, k, v = inputs = [Parameter(x.to(device, dtype)) for x in host]  # torch.func forbids `requires_grad_`.
    starts = [torch.tensor([0, *accumulate(x)], dtype=torch.int32, device=device) for x in (queries, keys)]
    try:
        output, _ = attend(q, k, v, Bounds(starts[0], starts[1], max(queries), max(keys)), sees, scale)
        actual = output, *torch.autograd.grad(output, inputs, grad.to(output))
    except torch.OutOfMemoryError:  # It says nothing about the kernel, and must not be remembered.
        raise
    except RuntimeError:
        return False
    q, k, v = inputs = [Parameter(x) for x in host]
    output, _ = reference.by_document(q, k, v, queries, keys, sees, scale)
    pairs = zip(actual, (output, *torch.autograd.grad(output, inputs, grad)), strict=True)
    return all((ours.cpu() - exact).norm() <= 0.03 * exact.norm() for ours, exact in pairs)
