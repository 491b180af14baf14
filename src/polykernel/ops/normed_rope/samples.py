"""The operator's entry in the catalogue."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._samples import Entry, Maker, Sample, Workload, tensors
from ..rope.samples import ENTRIES as ROTATIONS
from ..rope.samples import attention
from . import joined_rms_norm_rope, reference, rms_norm_rope

_ROPE = ROTATIONS[0]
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


def _joined(make: Maker, parts: Tensors, table: Sequence[int], dtype: Any = None) -> tuple[Any, ...]:
    normed = [*(each for x in parts for each in (x, make(x.shape[-1]))), None, None]
    return *normed[:4], make(*table, dtype=dtype), make(*table, dtype=dtype)


def _joined_samples(make: Maker) -> Iterator[Sample]:
    options = {"unsqueeze_dim": 2, "interleaved": True, "casting": "gemma"}
    parts = make(2, 1, 2, 16), make(2, 2, 2, 16)
    yield Sample("two parts", _joined(make, parts, (1, 3, 16)), options)
    alone = _joined(make, [make(1, 2, 3, 48)], (1, 2, 48), torch.float32)
    yield Sample("one part, alternating", alone, {**options, "alternating": True})
    heads_first = [x.transpose(1, 2) for x in (make(2, 2, 3, 24), make.padded(2, 1, 3, 24, before=1))]
    yield Sample("heads first, partial", _joined(make, heads_first, (2, 3, 12)), {"offset": 1.0})
    *normed, cos, sin = _joined(make, [make(1, 2, 16, 1).mT, make(1, 2, 16, 2).mT], (1, 16, 3))
    yield Sample("transposed", (*normed, cos.mT, sin.mT))
    yield Sample("an empty part", _joined(make, [make(1, 2, 0, 16), make(1, 2, 2, 16)], (1, 2, 16)))


def _joined_workload(text: int, image: int) -> list[Workload]:
    def build(make: Maker) -> Sample:
        parts = [make(1, tokens, 24, 128) for tokens in (text, image)]
        options = {"unsqueeze_dim": 2, "interleaved": True, "casting": "gemma"}
        return Sample("", _joined(make, parts, (1, text + image, 128), torch.float32), options)

    elements = (text + image) * 24 * 128
    return [Workload(f"({text} + {image}) x 24 x 128", build, 2 * elements, 3 * elements, constants=2)]


def _workload(rope: Workload) -> Workload:
    def build(make: Maker) -> Sample:
        sample = rope.build(make)
        return replace(sample, args=_with_weights(make, sample.args))

    return replace(rope, build=build, backward_elements=3 * rope.forward_elements // 2)


_WORKLOADS = {size: [_workload(rope) for rope in ropes] for size, ropes in _ROPE.workloads.items()}
_MANY_TILES = tensors(*[(1, 2, 3, 16)] * 2, *[(16,)] * 2, *[(1, 3, 16)] * 2)
_JOINED_SIZES = {"gpu": (512, 32768), "models": (512, 4096), "cpu": (64, 448), "token": (1, 1)}
_JOINED_WORKLOADS = {size: _joined_workload(*tokens) for size, tokens in _JOINED_SIZES.items()}

ENTRIES = (
    Entry(rms_norm_rope, reference.rms_norm_rope, _samples, _WORKLOADS, many_tiles=_MANY_TILES),
    Entry(joined_rms_norm_rope, reference.joined_rms_norm_rope, _joined_samples, _JOINED_WORKLOADS),
)
