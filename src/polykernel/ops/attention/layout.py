"""How packed documents are cut, cast and laid out for torch's kernels."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._context import autocast_dtype

# Queries in one call, where a window needs a mask.
WINDOW_BLOCK = 256
# Without a mask, the CPU's kernel gives zeros for a query of NaN if its keys do not fill a vector.
WIDEST_VECTOR = 16
# A GPU's kernels read 16 bytes at a time.
_ALIGNMENT = 8


class Visibility(NamedTuple):
    """Which keys of its document a query sees: with a `window`, those less than that far away."""

    causal: bool
    window: int | None = None

    def within(self, longest: int) -> "Visibility":
        """Without a window that hides nothing."""
        return Visibility(self.causal) if self.window is not None and self.window >= longest else self


class Run(NamedTuple):
    """Consecutive documents of equal length, which make a batch."""

    documents: int
    queries: int
    keys: int


class Block(NamedTuple):
    """Some of a document's queries, the keys that any of them sees, and the additive mask over those."""

    queries: slice
    keys: slice
    mask: Tensor


def runs_of(queries: Sequence[int], keys: Sequence[int]) -> list[Run]:
    pairs = (pair for pair in zip(queries, keys, strict=True) if any(pair))
    return [Run(len([*run]), *pair) for pair, run in groupby(pairs)]


def batches(x: Tensor, runs: Sequence[Run], *, of_keys: bool = False) -> list[Tensor]:
    """A view `[documents, heads, length, ...]` of `[tokens, heads, ...]` for each run."""
    shapes = [(run.documents, run.keys if of_keys else run.queries) for run in runs]
    parts = x.split([count * length for count, length in shapes]) if len(runs) > 1 else (x,)
    return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]


class Band:
    """A window's blocks. Their masks are views of one, since autograd keeps them all."""

    def __init__(self, causal: bool, window: int, longest: int, like: Tensor) -> None:
        reach, rows = window - 1, min(WINDOW_BLOCK, longest)
        self._behind, self._ahead = _rounded(reach), 0 if causal else reach
        columns = _rounded(self._behind + rows + self._ahead)
        seen = torch.ones(rows, columns, dtype=torch.bool, device=like.device)
        seen.tril_(self._behind + self._ahead).triu_(self._behind - reach)
        self._mask = torch.zeros_like(seen, dtype=like.dtype).masked_fill_(~seen, -torch.inf)

    def blocks(self, length: int) -> Iterator[Block]:
        for start in range(0, length, WINDOW_BLOCK):
            end, origin = min(start + WINDOW_BLOCK, length), start - self._behind
            first, last = max(origin, 0), min(end + self._ahead, length)
            mask = self._mask[: end - start, first - origin : last - origin]
            yield Block(slice(start, end), slice(first, last), mask)


def dtype_for_sdpa(x: Tensor) -> torch.dtype:
    """Autocast leaves float64 alone."""
    return x.dtype if x.dtype == torch.float64 else autocast_dtype(x) or x.dtype


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if autocast_dtype(q) is None:
        return q, k, v
    return q.to(dtype_for_sdpa(q)), k.to(dtype_for_sdpa(k)), v.to(dtype_for_sdpa(v))


def common_dim(q: Tensor, v: Tensor) -> int:
    """Flash takes one dim for q, k and v. Zeros beyond their own change nothing but the default scale."""
    dim = max(q.shape[-1], v.shape[-1])
    return dim if q.is_cpu else _rounded(dim)


def readable(x: Tensor, dim: int = 0) -> Tensor:
    """`[tokens, heads, dim]` in strides that the fused kernels take, widened with zeros to `dim`."""
    if dim > x.shape[2]:
        x = pad(x, (0, dim - x.shape[2]))
    token, head, element = x.stride()
    is_aligned = x.is_cpu or not any(each % _ALIGNMENT for each in (token, head, x.storage_offset()))
    if element == 1 and min(token, head) >= x.shape[2] and is_aligned:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _rounded(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT
