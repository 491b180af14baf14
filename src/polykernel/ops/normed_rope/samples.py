"""The operator's entry in the catalogue."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._samples import Entry, Maker, Sample, Workload, tensors
from ..rope.samples import ENTRIES as ROTATIONS
from ..rope.samples import attention
from . import reference, rms_norm_rope

(_ROPE,) = ROTATIONS
Tensors = Sequence[Tensor]


def _with_weights(make: Maker, tensors: Tensors, dtype: torch.dtype | None = None) -> tuple[Tensor, ...]:
    q, k, cos, sin = tensors
    return q, k, make(q.shape[-1], dtype=dtype), make(q.shape[-1], dtype=dtype), cos, sin


def _samples(make: Maker) -> Iterator[Sample]:
    def sample(label: str, tensors: Tensors, dtype: torch.dtype | None = None, **options: Any) -> Sample:
        return Sample(label, _with_weights(make, tensors, dtype), options)

    yield sample("plain", attention(make, 1, 2, (2, 2), 32, (1, 2, 32)))
    yield sample("positions per row", attention(make, 2, 2, (2, 2), 16, (2, 2, 16)), offset=1.0, eps=0.5)
    yield sample("head size 96", attention(make, 1, 1, (9, 3), 96, (1, 1, 96)), eps=0.0)
    yield sample("gemma", attention(make, 1, 1, (4, 2), 32, (1, 1, 32)), offset=1.0, casting="gemma")
    yield sample("fp32 weights", attention(make, 1, 1, (2, 2), 32, (1, 1, 32)), torch.float32)
    yield sample("interleaved", attention(make, 1, 1, (4, 2), 48, (1, 1, 48)), interleaved=True)
    yield sample("partial", attention(make, 2, 2, (3, 1), 80, (2, 2, 20)), offset=1.0, casting="gemma")
    yield sample("interleaved, partial", attention(make, 1, 2, (3, 1), 48, (1, 2, 20)), interleaved=True)
    yield sample("no tokens", attention(make, 2, 0, (2, 1), 16, (1, 0, 16)))
    tables = make(1, 2, 16), make(1, 2, 16)
    packed = make.padded(1, 2, 96, before=1, after=3).unflatten(-1, (6, 16))
    yield sample("packed, tokens first", (packed[:, :, :2], packed[:, :, 3:5], *tables), unsqueeze_dim=2)
    yield sample("transposed", (make(1, 2, 16, 2).mT, make(1, 2, 2, 16), make(1, 16, 2).mT, tables[1]))


def _workload(rope: Workload) -> Workload:
    def build(make: Maker) -> Sample:
        sample = rope.build(make)
        return replace(sample, args=_with_weights(make, sample.args))

    return replace(rope, build=build, backward_elements=3 * rope.forward_elements // 2)


_WORKLOADS = {size: [_workload(rope) for rope in ropes] for size, ropes in _ROPE.workloads.items()}
_MANY_TILES = tensors(*[(1, 2, 3, 16)] * 2, *[(16,)] * 2, *[(1, 3, 16)] * 2)

ENTRIES = (Entry(rms_norm_rope, reference.rms_norm_rope, _samples, _WORKLOADS, many_tiles=_MANY_TILES),)
