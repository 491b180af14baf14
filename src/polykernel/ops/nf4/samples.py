"""The operator's entry in the catalogue."""

from collections.abc import Iterator
from functools import partial

import torch

from .._samples import Entry, Maker, Sample, Workload
from . import nf4_dequantize, reference
from .reference import GROUP


def _sample(make: Maker, label: str, rows: int, cols: int, block: int = 64, *, nested: bool = True) -> Sample:
    numbers, octets = partial(make, dtype=torch.float32), partial(make.integers, 256, dtype=torch.uint8)
    packed, blocks = octets((rows * cols + 1) // 2, 1), -(-rows * cols // block)
    if nested:
        scales = octets(blocks), numbers(256), numbers(-(-blocks // GROUP)), numbers()
    else:
        scales = numbers(blocks), None, None, None  # type: ignore[assignment]
    return Sample(label, (packed, numbers(16), *scales, rows, cols, block, make.dtype))


def _samples(make: Maker) -> Iterator[Sample]:
    yield _sample(make, "plain", 3, 64)
    yield _sample(make, "fp32 scales", 5, 96, nested=False)
    yield _sample(make, "one element", 1, 1)
    yield _sample(make, "odd", 5, 37, 32)
    yield _sample(make, "two groups", 66, 130, 32)
    yield _sample(make, "long blocks", 3, 3000, 4096, nested=False)
    yield _sample(make, "blocks of three", 4, 5, 3)
    yield _sample(make, "every other", 4, 48).map(lambda tensor: torch.stack([tensor, tensor], -1)[..., 1])
    yield _sample(make, "no rows", 0, 64)


def _workload(rows: int, cols: int, *, nested: bool = True) -> Workload:
    count, name = rows * cols, f"{rows} x {cols}{'' if nested else ', fp32 scales'}"
    build = partial(_sample, label="", rows=rows, cols=cols, nested=nested)
    return Workload(name, build, count, 0, fixed_bytes=count // 2 + count // 64 * (1 if nested else 4))


_SIZES = {
    "gpu": [_workload(14336, 4096)],
    "models": [_workload(14336, 4096), _workload(14336, 4096, nested=False), _workload(1024, 4096)],
    "cpu": [_workload(2048, 1024)],
    "token": [_workload(4, 1024)],
}
ENTRIES = (
    Entry(
        nf4_dequantize,
        reference.nf4_dequantize,
        _samples,
        _SIZES,
        differentiable=False,
        awkward="every other",
        many_tiles=partial(_sample, label="", rows=9, cols=2100),
    ),
)
