"""Group norm's entry in the catalogue."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._samples import Entry, Maker, Sample, Workload
from . import group_norm, reference

_SILU = {"activation": "silu"}


def _sample(make: Maker, label: str, x: Tensor, groups: int, **options: object) -> Sample:
    return Sample(label, (x, groups, make(x.shape[1]), make(x.shape[1])), _SILU | options)


def _last(make: Maker, batch: int, channels: int, *sides: int) -> Tensor:
    return make(batch, *sides, channels).movedim(-1, 1)


def _samples(make: Maker) -> Iterator[Sample]:
    yield _sample(make, "plain", 3 * make(2, 8, 4, 6) + 1, 2)
    yield _sample(make, "channels last", _last(make, 2, 24, 5, 3), 4)
    yield _sample(make, "many positions", make(1, 6, 301), 2)
    yield _sample(make, "many positions, channels last", _last(make, 1, 40, 3, 10, 9), 2)
    yield _sample(make, "large mean", make(2, 4, 150) + 100, 1, eps=0.5, activation=None)
    yield _sample(make, "no positions of its own", make.padded(2, 12, before=1, after=3), 2)
    yield _sample(make, "transposed", make(2, 5, 6).mT, 2)
    yield _sample(make, "no samples", make(0, 4, 3), 2)
    yield Sample("no parameters", (make(2, 4, 16), 2, None, None), _SILU)
    yield Sample("fp32 parameters", (make(2, 4, 16), 2, *make(2, 4, dtype=torch.float32)), _SILU)


def _workloads(*shapes: tuple[int, int, int]) -> list[Workload]:
    def one(batch: int, channels: int, side: int, is_last: bool) -> Workload:
        def build(make: Maker) -> Sample:
            shape = batch, channels, side, side
            return _sample(make, "", _last(make, *shape) if is_last else make(*shape), 32)

        count, label = batch * channels * side**2, f"{batch} x {channels} x {side} x {side}"
        return Workload(label + ", channels last" * is_last, build, 2 * count, 3 * count)

    return [one(*shape, is_last) for shape in shapes for is_last in (False, True)]


# SDXL's UNet and its VAE.
_SIZES = {"gpu": [(1, 128, 1024)], "models": [(2, 320, 128), (2, 2560, 32)], "cpu": [(2, 320, 64)]}
ENTRIES = (
    Entry(
        group_norm,
        reference.group_norm,
        _samples,
        {size: _workloads(*shapes) for size, shapes in (_SIZES | {"token": [(1, 1280, 8)]}).items()},
        composite=True,
        awkward="channels last",
        many_tiles=lambda make: _sample(make, "", _last(make, 3, 8, 20, 30), 2),
    ),
)
