"""The operator's entry in the catalogue."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from .._samples import Entry, Maker, Sample, Workload
from ..rope.samples import ENTRIES as ROTATIONS
from . import reference, rms_norm_rope

(_ROPE,) = ROTATIONS


def _with_weights(make: Maker, sample: Sample, dtype: torch.dtype | None = None) -> Sample:
    q, k, cos, sin = sample.args
    return replace(sample, args=(q, k, *(make(q.shape[-1], dtype=dtype) for _ in range(2)), cos, sin))


def _samples(make: Maker) -> Iterator[Sample]:
    whole = [sample for sample in _ROPE.samples(make) if "partial" not in sample.label]
    yield from (_with_weights(make, sample) for sample in whole if sample.label != "one pair")
    plain = _with_weights(make, whole[0])
    yield Sample("transposed", tuple(arg.mT.contiguous().mT if arg.dim() > 1 else arg for arg in plain.args))
    yield Sample("no eps", _with_weights(make, whole[2]).args, {"eps": 0.0})
    yield Sample("offset", plain.args, {"offset": 1.0, "eps": 0.5})
    yield Sample("gemma", plain.args, {"offset": 1.0, "casting": "gemma"})
    yield Sample("fp32 weights", _with_weights(make, whole[0], torch.float32).args)


def _workload(rope: Workload) -> Workload:
    backward = 3 * rope.forward_elements // 2
    return replace(rope, build=lambda make: _with_weights(make, rope.build(make)), backward_elements=backward)


_WORKLOADS = {size: [_workload(rope) for rope in ropes] for size, ropes in _ROPE.workloads.items()}

ENTRIES = (Entry(rms_norm_rope, reference.rms_norm_rope, _samples, _WORKLOADS),)
