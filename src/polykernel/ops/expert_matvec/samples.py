"""The operator's entry in the catalogue."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._samples import Entry, Maker, Sample, Workload
from ..mx.formats import BLOCK
from . import expert_matvec, reference


def _by_keyword(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def expert_matvec(x: Tensor, weight: Tensor, experts: Tensor, gate: str = "", **given: Tensor) -> Tensor:
        scales, bias, gates, residual = (
            given[name].detach() if name in given else None
            for name in ("scales", "bias", "gates", "residual")
        )
        return function(x.detach(), weight.detach(), scales, bias, experts, gates, residual, gate, False)

    return expert_matvec


def _sample(
    make: Maker, label: str, tokens: int, k: int, shape: tuple[int, int, int], has: str = "", **options: Any
) -> Sample:
    """The `shape` is the weight's. It `has` any of a bias, gates, a residual, padding and MXFP4."""
    (count, height, width), octets = shape, partial(make.integers, dtype=torch.uint8)
    experts = (torch.arange(tokens * k, device=make.device) * 7 % count).view(tokens, k)
    if "padding" in has:
        experts[0, 0], experts[-1, -1] = -1, count
    shapes = {"bias": (count, height), "gates": (tokens, k), "residual": (tokens, height)}
    options |= {name: make(*each) for name, each in shapes.items() if name in has}
    if "MXFP4" in has:
        weight = octets(256, count, height, width // 2)
        options["scales"] = 120 + octets(4, count, height, width // BLOCK)
    else:
        weight = make(*shape) / width**0.5
    return Sample(label, (make(tokens * k if "gates" in has else tokens, width), weight, experts), options)


def _samples(make: Maker) -> Iterator[Sample]:
    yield _sample(make, "plain", 2, 2, (4, 12, 40))
    yield _sample(make, "a gate", 2, 3, (5, 38, 72), "bias, padding", gate="silu")
    yield _sample(make, "a sum", 2, 3, (4, 9, 24), "gates, residual, padding")
    yield _sample(make, "MXFP4", 1, 2, (3, 10, 160), "MXFP4, bias, gates")
    yield _sample(make, "MXFP4 and a gate", 2, 1, (2, 6, 32), "MXFP4", gate="gelu_tanh")
    yield _sample(make, "transposed", 1, 2, (3, 8, 8)).map(lambda x: x.mT if x.dim() == 3 else x)


def _workload(k: int, shape: tuple[int, int, int], has: str = "", **options: Any) -> Workload:
    name = ", ".join(filter(None, (f"top {k} of {' x '.join(map(str, shape))}", has, *options.values())))
    count, is_packed = k * shape[1] * shape[2], "MXFP4" in has
    build = partial(_sample, label="", tokens=1, k=k, shape=shape, has=has, **options)
    return Workload(name, build, 0 if is_packed else count, 0, fixed_bytes=is_packed * count * 17 // 32)


_SIZES = {
    "gpu": [_workload(2, (8, 28672, 4096), gate="silu")],
    "models": [
        _workload(8, (128, 1536, 2048), gate="silu"),
        _workload(8, (128, 2048, 768), "gates, residual"),
        _workload(4, (32, 5760, 2880), "MXFP4, bias"),
    ],
    "cpu": [_workload(2, (8, 1024, 1024))],
    "token": [_workload(2, (8, 256, 256))],
}
ENTRIES = (
    Entry(
        _by_keyword(expert_matvec),
        _by_keyword(reference.expert_matvec),
        _samples,
        _SIZES,
        differentiable=False,
        composite=True,
        many_tiles=lambda make: _sample(make, "", 4, 2, (3, 20, 8), "gates"),
    ),
)
