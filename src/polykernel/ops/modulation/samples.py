"""Modulation's entries in the catalogue."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from .._samples import Entry, Maker, Sample, Workload, Workloads
from . import gated_add, gated_add_modulate, modulate, reference

FP32 = torch.float32
_LAYER = {"norm": "layer"}
# Of a tensor, its vectors, another tensor and the options: the arguments.
Arrange = Callable[[Tensor, list[Tensor], Tensor, dict[str, object]], Sample]


def _modulated(x: Tensor, vectors: list[Tensor], _: Tensor, options: dict[str, object]) -> Sample:
    return Sample("", (x, *vectors[1:]), options)


def _gated(x: Tensor, vectors: list[Tensor], branch: Tensor, options: dict[str, object]) -> Sample:
    return Sample("", (x, vectors[0], branch), {"dtype": options.get("dtype")})


def _both(x: Tensor, vectors: list[Tensor], branch: Tensor, options: dict[str, object]) -> Sample:
    return Sample("", (x, vectors[0], branch, *vectors[1:]), options)


def _chunks(make: Maker, *shape: int, dtype: torch.dtype | None = None) -> list[Tensor]:
    """As one projection makes them."""
    return [*make(*shape[:-1], 3 * shape[-1], dtype=dtype).chunk(3, -1)]


def _samples(arrange: Arrange) -> Callable[[Maker], Iterator[Sample]]:
    def samples(make: Maker) -> Iterator[Sample]:
        def one(label: str, x: Tensor, vectors: list[Tensor] | None = None, **options: object) -> Sample:
            vectors = vectors or _chunks(make, len(x), *[1] * (x.dim() - 2), x.shape[-1])
            return replace(arrange(x, vectors, make(*x.shape), _LAYER | options), label=label)

        yield one("plain", 3 * make(2, 3, 64) + 1)
        yield one("many rows, odd width", make(2, 75, 37))
        yield one("end of a sequence", make.padded(2, 5, 40, before=1, after=7)[:, 2:])
        yield one("transposed", make(2, 24, 5).mT)
        yield one("one vector", make(2, 3, 16), _chunks(make, 16))
        yield one("a vector for each token", make(2, 2, 16), _chunks(make, 2, 2, 16))
        yield one("batch second", make(3, 2, 16), _chunks(make, 2, 16))
        yield one("fp32 vectors", make(2, 3, 48), _chunks(make, 2, 1, 48, dtype=FP32), dtype=_narrow(make))
        yield one("fp32 stream", make(2, 3, 48, dtype=FP32))
        yield one("no tokens", make(2, 0, 8))
        if arrange is _both:  # It runs every kernel.
            yield one("wider than a tile", make(2, 1, 8200), _chunks(make, 2, 1, 8200))
        if arrange is not _gated:
            yield one("rms, no shift", make(2, 3, 48), _chunks(make, 2, 1, 48)[:2], norm="rms", eps=0.0)
            yield one("no norm, no offset", make(2, 3, 48), norm=None, offset=0.0)

    return samples


def _narrow(make: Maker) -> torch.dtype | None:
    return None if make.dtype == FP32 else make.dtype


def _workloads(arrange: Arrange, forward: int, backward: int) -> Workloads:
    def one(batch: int, tokens: int, width: int, is_wan: bool = False, **options: object) -> Workload:
        def build(make: Maker) -> Sample:
            vectors = _chunks(make, batch, 1, width, dtype=FP32 if is_wan else None)
            given = _LAYER | options | ({"dtype": _narrow(make)} if is_wan and arrange is not _both else {})
            return arrange(make(batch, tokens, width), vectors, make(batch, tokens, width), given)

        count = batch * tokens * width
        label = f"{batch} x {tokens} x {width}" + ", fp32 vectors" * is_wan + ", no norm" * bool(options)
        return Workload(label, build, forward * count, backward * count)

    # Flux, SD3 and Wan 14B.
    models = [one(1, 4096, 3072), one(2, 4096, 1536), one(1, 32760, 5120, arrange is not _both)]
    models += [one(1, 4096, 3072, norm=None), one(1, 1024, 32768)] if arrange is not _gated else []
    return {
        "gpu": [one(8, 4608, 3072)],
        "models": models,
        "cpu": [one(2, 256, 3072)],
        "token": [one(1, 1, 3072)],
    }


def _many_tiles(make: Maker) -> Sample:
    return _both(make(3, 35, 40), _chunks(make, 3, 1, 40), make(3, 35, 40), dict(_LAYER))


ENTRIES = (
    Entry(modulate, reference.modulate, _samples(_modulated), _workloads(_modulated, 2, 3)),
    Entry(gated_add, reference.gated_add, _samples(_gated), _workloads(_gated, 3, 3)),
    Entry(
        gated_add_modulate,
        reference.gated_add_modulate,
        _samples(_both),
        _workloads(_both, 4, 6),
        many_tiles=_many_tiles,
    ),
)
