"""Sample inputs and benchmark shapes for attention."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .._samples import Entry, Maker, Sample, Workload
from . import reference, varlen_attention

# The heads of q, those of k and v, and their dim.
LLAMA_8B, QWEN3_06B, SMOLLM2 = (32, 8, 128), (16, 8, 128), (9, 3, 64)
Sizes = tuple[int, int, int]
# 8,192 tokens, as a packed row of a chat data set has them.
PACKED = (1310, 244, 2048, 517, 96, 871, 1502, 333, 689, 582)


def _bounds(make: Maker, lengths: Sequence[int], dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=dtype, device=make.device)


def _call(make: Maker, label: str, lengths: Sequence[int], sizes: Sizes, **options: Any) -> Sample:
    heads, key_heads, dim = sizes
    tensors = (make(sum(lengths), count, dim) for count in (heads, key_heads, key_heads))
    return Sample(label, (*tensors, _bounds(make, lengths)), options)


def _samples(make: Maker) -> Iterator[Sample]:
    yield _call(make, "plain", (5, 1, 9, 9), (4, 2, 16))
    transposed = (
        make(4, 20, 8).transpose(0, 1),
        make(8, 2, 20).permute(2, 1, 0),
        make.padded(20, 2, 8, before=1),
    )
    yield Sample("transposed", (*transposed, _bounds(make, (13, 7), torch.int64)), {"window": 4})
    yield _call(make, "both directions", (7, 0, 30, 0), (3, 3, 32), causal=False, scale=0.1)
    yield _call(make, "a window in both directions", (2, 41), (4, 1, 24), causal=False, window=5)
    *tensors, bounds = _call(make, "", (11, 17), (2, 2, 20)).args
    yield Sample("narrow values", (*tensors[:2], make(28, 2, 6), bounds))
    yield Sample("bounds on the host", (*tensors, bounds.cpu()))
    yield _call(make, "no tokens", (0, 0), (2, 1, 8))
    if make.device.type == "cpu":  # On a GPU, backward sums a long document's blocks in any order.
        yield _call(make, "several blocks", (600, 30), (2, 1, 8), window=70)


def _workload(lengths: Sequence[int], sizes: Sizes, window: int | None = None) -> Workload:
    (heads, key_heads, dim), tokens = sizes, sum(lengths)
    seen = sum(min(place + 1, window or length) for length in lengths for place in range(length))

    def gemms(sample: Sample, backward: bool) -> Callable[[], object]:
        """As much arithmetic in dense GEMMs, as if every query saw the mean number of keys."""
        queries = sample.args[0].detach().flatten(1)
        keys = queries[: seen // tokens].T
        return lambda: [torch.mm(queries, keys) for _ in range(6 if backward else 2)]

    def build(make: Maker) -> Sample:
        return _call(make, "", lengths, sizes, window=window)

    shape = f"{tokens} in {len(lengths)} x {heads}/{key_heads} x {dim}" + (
        f", window {window}" if window else ""
    )
    moved = 2 * tokens * (heads + key_heads) * dim
    return Workload(shape, build, moved, 2 * moved, 0, gemms)


ENTRIES = (
    Entry(
        varlen_attention,
        reference.varlen_attention,
        _samples,
        {
            "gpu": [_workload(PACKED, LLAMA_8B), _workload(PACKED, LLAMA_8B, window=512)],
            "models": [_workload(PACKED, QWEN3_06B)],
            "cpu": [_workload((310, 44, 512, 158), SMOLLM2)],
            "token": [_workload((3, 5), LLAMA_8B)],
        },
        composite=True,
        precision=4e-6,
    ),
)
