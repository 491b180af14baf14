"""The activations' entries in the catalogue."""

from collections.abc import Iterator

from .. import activation
from .._samples import Build, Entry, Maker, Sample, Samples, Workload, Workloads, layouts, tensors
from . import reference


def _unary(make: Maker) -> Iterator[Sample]:
    yield from (Sample(label, (x,)) for label, x in layouts(make, 1))
    yield Sample("scalar", (make(),))
    yield Sample("channels last, sliced", (make(2, 5, 3, 8)[..., :6].permute(0, 3, 1, 2),))


def _packed(make: Maker) -> Iterator[Sample]:
    yield from (Sample(label, (x,)) for label, x in layouts(make, 2))


def _thresholded(make: Maker) -> Iterator[Sample]:
    yield from _packed(make)
    yield Sample("threshold", (make(4, 64),), {"threshold": 0.5})


def _gated(make: Maker) -> Iterator[Sample]:
    for (label, gate), (_, up) in zip(layouts(make, 1), layouts(make, 1), strict=True):
        yield Sample(label, (gate, up))
    yield Sample("halves of one tensor", make(3, 96).chunk(2, dim=-1))
    yield Sample("unlike strides", (make(24, 5).T, make(5, 24)))


def _gated_gelu(make: Maker) -> Iterator[Sample]:
    yield from _gated(make)
    yield Sample("erf", (3 * make(4, 64), make(4, 64)), {"approximate": "none"})


def _joined(make: Maker) -> Iterator[Sample]:
    yield Sample("plain", (make(2, 3, 16), 3 * make(2, 3, 64)))
    yield Sample("odd widths", (make(5, 3), make(5, 37)), {"function": "relu_squared"})
    yield Sample("sliced", (make.padded(3, 8, after=8), make.padded(3, 40, before=1)), {"function": "silu"})
    yield Sample("transposed", (make(8, 5).T, make(24, 5).T))
    yield Sample("no rows", (make(0, 8), make(0, 8)))


def _joined_workloads() -> Workloads:
    def one(rows: int) -> list[Workload]:
        build, moved = tensors((rows, 3072), (rows, 12288)), 2 * rows * (3072 + 12288)
        return [Workload(f"{rows} x (3072 + 12288)", build, moved, 3 * rows * 12288)]

    return {"gpu": one(16384), "models": one(4608), "cpu": one(128), "token": one(1)}


def _workloads(width: int, inputs: int, halves: int) -> Workloads:
    def one(rows: int, width: int) -> list[Workload]:
        build = tensors(*[(rows, width)] * inputs)
        read, written = inputs * rows * width, rows * width // halves
        return [Workload(f"{rows} x {width}", build, read + written, 2 * read + written)]

    models = [shape for inner in (14336, 3072, 25600) for shape in one(8192, halves * inner)]
    return {"gpu": one(16384, width), "models": models, "cpu": one(512, 4096), "token": one(1, width)}


def _entry(name: str, samples: Samples, workloads: Workloads, many_tiles: Build | None = None) -> Entry:
    function, definition = getattr(activation, name), getattr(reference, name)
    return Entry(function, definition, samples, workloads, many_tiles=many_tiles)


_UNARY, _PACKED, _GATED = _workloads(8192, 1, 1), _workloads(16384, 1, 2), _workloads(14336, 2, 1)
_UNARY_NAMES = ("gelu_new", "gelu_fast", "gelu_quick", "silu", "gelu", "gelu_tanh", "relu_squared")
_PACKED_NAMES = ("mul_and_silu", "gelu_and_mul", "mul_and_gelu", "gelu_tanh_and_mul")

ENTRIES = (
    _entry("silu_and_mul", _packed, _PACKED, tensors((5, 2 * 1100))),
    *(_entry(name, _packed, _PACKED) for name in _PACKED_NAMES),
    _entry("fatrelu_and_mul", _thresholded, _PACKED),
    *(_entry(name, _unary, _UNARY) for name in _UNARY_NAMES),
    _entry("swiglu", _gated, _GATED, tensors((5, 2100), (5, 2100))),
    _entry("geglu", _gated_gelu, _GATED),
    _entry("cat_activation", _joined, _joined_workloads()),
)
