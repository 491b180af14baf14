"""Rope's entry in the catalogue."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._samples import Entry, Maker, Sample, Workload, tensors
from . import reference, rope, rope_one

Sizes = tuple[int, ...]


def attention(
    make: Maker, batch: int, length: int, heads: Sizes, size: int, table: Sizes, **options: Any
) -> tuple[Tensor, ...]:
    """q and k as attention makes them, transposed from `[batch, length, heads, size]`, and the tables."""
    q, k = (make(batch, length, count, size).transpose(1, 2) for count in heads)
    return q, k, make(*table, **options), make(*table, **options)


def _samples(make: Maker) -> Iterator[Sample]:
    yield Sample("grouped heads", attention(make, 2, 3, (4, 2), 32, (1, 3, 32)))
    yield Sample("positions per row", attention(make, 2, 3, (2, 2), 16, (2, 3, 16)))
    yield Sample("one token", attention(make, 1, 1, (9, 3), 64, (1, 1, 64)))
    yield Sample("head size 96", attention(make, 1, 2, (3, 1), 96, (1, 2, 96)))
    yield Sample("more heads than a tile", attention(make, 1, 2, (71, 1), 64, (1, 2, 64)))
    yield Sample("one pair", attention(make, 1, 2, (3, 1), 2, (1, 2, 2)))
    yield Sample("partial", attention(make, 2, 2, (3, 1), 80, (2, 2, 20)))
    yield Sample("partial, odd head size", attention(make, 1, 2, (3, 1), 11, (1, 2, 6)))
    yield Sample("fp32 tables", attention(make, 1, 3, (2, 1), 32, (1, 3, 32), dtype=torch.float32))
    yield Sample("no tokens", attention(make, 2, 0, (2, 1), 16, (1, 0, 16)))
    interleaved = {"interleaved": True}
    yield Sample("interleaved", attention(make, 2, 2, (4, 2), 32, (2, 2, 32)), interleaved)
    yield Sample("interleaved, partial", attention(make, 1, 3, (3, 1), 48, (1, 3, 20)), interleaved)
    tables = make(1, 3, 16), make(1, 3, 16)
    yield Sample("contiguous", (make(2, 4, 3, 16), make(2, 1, 3, 16), *tables))
    yield Sample("tokens first", (make(2, 3, 4, 16), make(2, 3, 1, 16), *tables), {"unsqueeze_dim": 2})
    packed = make.padded(2, 3, 96, before=1, after=3).unflatten(-1, (6, 16)).transpose(1, 2)
    yield Sample("slices of a packed projection", (packed[:, :4], packed[:, 4:5], *tables))
    yield Sample("strided elements", (make(1, 2, 16, 3).mT, make(1, 1, 3, 16), make(1, 16, 3).mT, tables[1]))
    unbatched = make(3, 4, 16), make(3, 2, 16), make(3, 16), make(3, 16)
    yield Sample("no batch", unbatched, {"unsqueeze_dim": -2})
    yield Sample("tables without a batch", attention(make, 2, 3, (2, 1), 16, (3, 16)), {"unsqueeze_dim": 0})


def _samples_of_one(make: Maker) -> Iterator[Sample]:
    def sample(label: str, x: Tensor, table: Sizes, dtype: Any = None, **options: Any) -> Sample:
        return Sample(label, (x, make(*table, dtype=dtype), make(*table, dtype=dtype)), options)

    tokens_first = {"unsqueeze_dim": 2, "interleaved": True}
    yield sample("tokens first", make(2, 2, 3, 32), (1, 2, 32), **tokens_first)
    yield sample(
        "alternating", make(1, 2, 3, 48), (1, 2, 48), torch.float32, alternating=True, **tokens_first
    )
    yield sample("alternating, partial", make(2, 1, 3, 40), (2, 1, 20), alternating=True, **tokens_first)
    yield sample("transposed", make(2, 2, 3, 16).transpose(1, 2), (2, 2, 16), torch.float32)
    yield sample("no batch", make.padded(2, 3, 16, before=1), (2, 16))
    yield sample("no tokens", make(2, 3, 0, 16), (1, 0, 16))


def _workload_of_one(tokens: int, heads: int, alternating: bool = False) -> list[Workload]:
    def build(make: Maker) -> Sample:
        tables = [make(1, tokens, 128, dtype=torch.float32) for _ in range(2)]
        options = {"unsqueeze_dim": 2, "interleaved": True, "alternating": alternating}
        return Sample("", (make(1, tokens, heads, 128), *tables), options)

    moved, table_bytes = 2 * tokens * heads * 128, 2 * tokens * 128 * 4
    shape = f"{tokens} x {heads} x 128{', alternating' if alternating else ''}"
    return [Workload(shape, build, moved, moved, constants=2, fixed_bytes=table_bytes)]


def _workload(batch: int, length: int, heads: tuple[int, int], size: int, share: int = 1) -> list[Workload]:
    def build(make: Maker) -> Sample:
        q, k, angles, _ = attention(make, batch, length, heads, size, (1, length, size // share // 2))
        angles = torch.cat((angles, angles), dim=-1)
        return Sample("", (q, k, angles.cos(), angles.sin()))

    moved = 2 * batch * length * sum(heads) * size
    shape = f"{batch} x {length} x ({heads[0]} + {heads[1]}) x {size}{', partial' if share > 1 else ''}"
    return [Workload(shape, build, moved, moved, constants=2)]


_WORKLOADS = {
    "gpu": _workload(8, 4096, (32, 8), 128),
    "models": [shape for heads in (32, 16, 64) for shape in _workload(4, 2048, (heads, 8), 128)],
    "cpu": _workload(1, 512, (24, 8), 128),
    "token": _workload(1, 1, (32, 8), 128),
}
_WORKLOADS["models"] += [
    _WORKLOADS["models"][0].with_options("interleaved", lambda _: {"interleaved": True}),
    *_workload(4, 2048, (16, 2), 256, share=4),
]
_MANY_TILES = tensors((1, 2, 3, 16), (1, 1, 3, 16), (1, 3, 16), (1, 3, 16))

_WORKLOADS_OF_ONE = {
    "gpu": _workload_of_one(32768, 40, alternating=True),
    "models": _workload_of_one(4608, 24),
    "cpu": _workload_of_one(512, 24),
    "token": _workload_of_one(1, 24),
}

ENTRIES = (
    Entry(rope, reference.rope, _samples, _WORKLOADS, awkward="partial", many_tiles=_MANY_TILES),
    Entry(rope_one, reference.rope_one, _samples_of_one, _WORKLOADS_OF_ONE),
)
