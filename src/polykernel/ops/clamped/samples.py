"""The operator's entry in the catalogue."""

from collections.abc import Iterator

from .._samples import Entry, Maker, Sample, Workload
from . import clamped_swiglu, reference


def _samples(make: Maker) -> Iterator[Sample]:
    for label, x in [
        ("plain", 5 * make(2, 3, 128)),
        ("one pair", make(2)),
        ("odd width", 5 * make(5, 74)),
        ("one element in", make.padded(3, 80, before=1, after=7)),
        ("odd stride", make.padded(3, 8, after=1)),
        ("sliced columns", make.padded(2, 3, 8, after=56)),
        ("transposed", 5 * make(48, 5).T),
        ("broadcast", make(1, 32).expand(4, -1)),
        ("no rows", make(0, 16)),
    ]:
        yield Sample(label, (x,))
    yield Sample("options", (2 * make(4, 64),), {"alpha": 1, "limit": 1.5})
    yield Sample("no limit", (5 * make(4, 64),), {"limit": float("inf")})


def _workload(rows: int, width: int) -> Workload:
    def build(make: Maker) -> Sample:
        return Sample("", (make(rows, 2 * width).mul_(3),))

    return Workload(f"{rows} x {2 * width}", build, 3 * rows * width, 5 * rows * width)


def _many_tiles(make: Maker) -> Sample:
    return Sample("", (5 * make(5, 1100),))


_WORKLOADS = {
    "gpu": [_workload(65536, 2880)],
    "models": [_workload(16384, 2880)],
    "cpu": [_workload(512, 2880)],
    "token": [_workload(4, 2880)],
}

ENTRIES = (Entry(clamped_swiglu, reference.clamped_swiglu, _samples, _WORKLOADS, many_tiles=_many_tiles),)
