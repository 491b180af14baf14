"""What a mask says, as documents: which queries see which keys. All of it is worked out on the host."""

import threading
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..._compat.subclasses import isolated
from ...ops.attention.documents import Documents, Visibility
from ...recognize.formulas import Refusal
from .packing import Packing, to_device


class Part(NamedTuple):
    """One call of attention. An index that is None stands for all tokens."""

    query_index: Tensor | None
    key_index: Tensor | None
    queries: Documents
    keys: Documents
    sees: Visibility


@dataclass(frozen=True, eq=False)
class Layout:
    """`real` marks the keys of a padded batch, and `starts` a packed one's documents: `[rows, length]`."""

    real: Tensor
    starts: Tensor | None
    sees: Visibility
    dtype: torch.dtype  # Of the dense mask, which is additive unless this is bool.
    device: torch.device
    packing: Packing | None = None  # The positions that attention's tensors have, if not all.

    @property
    def shape(self) -> tuple[int, ...]:
        """The rows and the length of attention's tensors."""
        return (*self.real.shape,) if self.packing is None else (1, self.packing.count)

    @cached_property
    def dense(self) -> Tensor:
        """Of the padded batch, `[rows, 1, length, length]`."""
        length, (causal, window) = self.real.shape[1], self.sees
        with torch.inference_mode(False):
            mask = torch.ones(length, length, dtype=torch.bool, device=self.device)
            mask = mask.tril_() if causal else mask
            mask = mask if window is None else mask.tril_(window - 1).triu_(1 - window)
            mask = mask & to_device(self.real, self.device)[:, None, None, :]
            if self.starts is not None:
                documents = to_device(self.starts.cumsum(1), self.device)[:, None]
                mask &= documents[..., None] == documents[..., None, :]
            return self._in_dtype(mask)

    def dense_of_packed(self) -> Tensor:
        """Of the one row that the packing makes, `[1, 1, count, count]`."""
        assert self.packing is not None
        positions, length = to_device(self.packing.positions, self.device), self.packing.length
        rows, columns = positions // length, positions % length
        mask = replace(self, dtype=torch.bool).dense[rows[:, None], 0, columns[:, None], columns]
        rows[len(rows) - self.packing.filler :] = -1
        return self._in_dtype((mask & (rows[:, None] == rows))[None, None])

    def _in_dtype(self, mask: Tensor) -> Tensor:
        if self.dtype == torch.bool:
            return mask
        return torch.full_like(mask, torch.finfo(self.dtype).min, dtype=self.dtype).masked_fill_(mask, 0)

    @cached_property
    def parts(self) -> list[Part] | None:
        """A query that is in none sees no key. None if the mask cannot be put as documents."""
        real, (causal, window) = self.real, self.sees
        if self.starts is not None:
            documents = Documents(bounds_from(self.starts).diff().tolist(), self.device)
            return [Part(None, None, documents, documents, self.sees)]
        seen = real.cumsum(1)
        masked, total = self._present & ~real, seen[:, -1:]
        seeing = masked & ((seen if causal else total) > 0)
        if not real.any() or (causal and (seeing & (seen < total)).any()):
            return None
        if window is not None:
            has_holes = (real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1) > 1).any()
            if has_holes or seeing.any():
                return None
        if not seeing.any():
            return [self._part(real, real, self.sees)]
        if not causal:
            return [self._part(real | seeing, real, self.sees)]
        # The pads on the right see all of their row.
        pads = self._part(seeing, real & seeing.any(1, keepdim=True), Visibility(causal=False))
        return [self._part(real, real, self.sees), pads]

    @cached_property
    def is_one_document_a_row(self) -> bool:
        """Whether the packing's `cu_seqlens` and `sees` tell all."""
        if self.packing is None or self.parts is None or len(self.parts) > 1:
            return False
        return self.parts[0].query_index is self.parts[0].key_index is None

    @cached_property
    def has_blind_queries(self) -> bool:
        """Whether `parts` leave any out."""
        return sum(sum(part.queries.lengths) for part in self.parts or ()) < int(self._present.sum())

    @cached_property
    def _present(self) -> Tensor:
        return torch.ones_like(self.real) if self.packing is None else self.packing.kept

    def _part(self, queries: Tensor, keys: Tensor, sees: Visibility) -> Part:
        index, documents = self._select(queries)
        key_index, key_documents = (index, documents) if keys is queries else self._select(keys)
        return Part(index, key_index, documents, key_documents, sees)

    def _select(self, positions: Tensor) -> tuple[Tensor | None, Documents]:
        lengths = *positions.sum(1).tolist(), 0 if self.packing is None else self.packing.filler
        documents = Documents([count for count in lengths if count], self.device)
        # Indexing with a mask would wake the CPU's threads, which can take milliseconds.
        chosen = positions.masked_select(self._present)
        return None if chosen.all() else to_device(chosen.nonzero()[:, 0], self.device), documents


def bounds_from(starts: Tensor) -> Tensor:
    """The `cu_seqlens` of all rows, one after another."""
    return functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()


class _Capture(threading.local):
    is_on = False


CAPTURE = _Capture()


@dataclass(frozen=True, eq=False)
class DeviceLayout:
    """One row of documents in a CUDA graph, where only the device may know their lengths."""

    cu_seqlens: Tensor
    shape: tuple[int, ...]
    sees: Visibility
    dtype: torch.dtype

    @property
    def device(self) -> torch.device:
        return self.cu_seqlens.device

    def in_place_of_documents(self, reason: str) -> Tensor:
        """The dense mask, `[1, 1, tokens, tokens]`, for a backward that runs the layer's Python again."""
        if CAPTURE.is_on:
            raise Refusal(reason)
        starts = torch.isin(torch.arange(self.shape[1], device="cpu"), self.cu_seqlens.cpu())[None]
        return Layout(torch.ones_like(starts), starts, self.sees, self.dtype, self.device).dense


@cache
def blind_queries_give_zeros(device: torch.device, dtype: torch.dtype) -> bool:
    """SDPA's result for a query that sees no key, as a pad on the left does, depends on its kernel."""
    with isolated(), torch.no_grad():
        x = torch.ones(1, 2, 128, 64, device=device, dtype=dtype)
        mask = torch.ones(1, 1, 128, 128, device=device, dtype=torch.bool).tril_(-1)
        return not functional.scaled_dot_product_attention(x, x, x, mask)[:, :, 0].any()
