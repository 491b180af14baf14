"""The operator's entry in the catalogue, whose tools take tensors but no lists."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._samples import Entry, Maker, Sample, Workload
from . import matvec, reference


def _flat(function: Callable[..., list[Tensor]]) -> Callable[..., tuple[Tensor, ...]]:
    def matvec(
        x: Tensor,
        first: Tensor,
        second: Tensor | None = None,
        third: Tensor | None = None,
        bias: Tensor | None = None,
        norm: Tensor | None = None,
        residual: Tensor | None = None,
        gate: str = "",
        offset: float = 0.0,
    ) -> tuple[Tensor, ...]:
        weights = [each.detach() for each in (first, second, third) if each is not None]
        biases = [] if bias is None else [*bias.detach().split([*map(len, weights)])]
        vectors = (None if each is None else each.detach() for each in (residual, norm))
        casting = "gemma" if offset else "llama"
        return (*function(x.detach(), weights, biases, *vectors, 1e-6, offset, casting, gate, False),)

    return matvec


def _sample(
    make: Maker, label: str, rows: int, width: int, *heights: int, has: str = "", **options: object
) -> Sample:
    """It `has` any of a bias, a norm and a residual."""
    matrices = [make(height, width) / width**0.5 for height in heights]
    shapes = {"bias": (sum(heights),), "norm": (width,), "residual": (rows, heights[0])}
    vectors = {name: make(*shape) for name, shape in shapes.items() if name in has}
    return Sample(label, (make(rows, width), *matrices), vectors | options)


def _samples(make: Maker) -> Iterator[Sample]:
    yield _sample(make, "plain", 2, 64, 24)
    for rows in (1, 3):
        yield _sample(make, f"three layers, {rows} rows", rows, 150, 20, 7, 9, has="norm, bias")
        yield _sample(
            make, f"a gate, {rows} rows", rows, 72, 19, 19, has="norm, bias", gate="silu", offset=1.0
        )
        yield _sample(make, f"a residual, {rows} rows", rows, 37, 18, has="residual")
    yield _sample(make, "GELU, 16 rows", 16, 16, 8, 8, has="residual", gate="gelu_tanh")
    yield _sample(make, "many rows", 17, 8, 8)
    yield Sample("fp32 weights", (make(2, 40), make(9, 40, dtype=torch.float32)))
    yield Sample("transposed", (make(24, 2).T, make(24, 5).T))
    yield Sample("one element in", (make.padded(1, 40, before=1), make(8, 40)))


def _workload(rows: int, width: int, *heights: int, has: str = "", **options: object) -> Workload:
    name = ", ".join(
        filter(None, (f"{rows} x {width} x {'+'.join(map(str, heights))}", has, *map(str, options.values())))
    )
    return Workload(
        name,
        lambda make: _sample(make, "", rows, width, *heights, has=has, **options),
        width * sum(heights),
        0,
    )


_LAYER = [
    each
    for rows in (1, 8)
    for each in (
        _workload(rows, 4096, 4096, 1024, 1024, has="norm"),
        _workload(rows, 4096, 14336, 14336, has="norm", gate="silu"),
        _workload(rows, 14336, 4096, has="residual"),
    )
]
_SIZES = {
    "gpu": [_workload(1, 4096, 128256, has="norm")],
    "models": _LAYER,
    "cpu": [_workload(1, 1024, 4096)],
    "token": [_workload(1, 1024, 1024)],
}
ENTRIES = (
    Entry(
        _flat(matvec),
        _flat(reference.matvec),
        _samples,
        _SIZES,
        differentiable=False,
        composite=True,
        many_tiles=lambda make: _sample(make, "", 3, 40, 70, 20, has="norm"),
    ),
)
