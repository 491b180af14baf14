"""The operator's entry in the catalogue, whose tools take tensors but no lists."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._samples import Entry, Maker, Sample, Workload
from ..nf4 import GROUP
from . import Arguments, Norm, matvec, reference

_SCALES = "scales", "scale_table", "group_scales", "offset"


def _flat(function: Callable[..., list[Tensor]]) -> Callable[..., tuple[Tensor, ...]]:
    def matvec(
        x: Tensor,
        *weights: Tensor,
        gate: str = "",
        offset: float = 0.0,
        ranks: tuple[int, ...] = (),
        block: int = 0,
        is_autocast: bool = False,
        **given: Tensor,
    ) -> tuple[Tensor, ...]:
        """Any bias, down, up, scales and so on have their weight's number after their name."""
        named = {name: each.detach() for name, each in given.items()}

        def listed(*names: str) -> list[Any]:
            return [named.get(f"{name}{index}") for index in range(len(weights)) for name in names]

        def present(*names: str) -> list[Tensor]:
            return [each for each in listed(*names) if each is not None]

        dtype = present("bias")[0].dtype if is_autocast else x.dtype
        call = Arguments(x.detach(), [each.detach() for each in weights], dtype, dtype, present("bias"))
        norm = Norm(named.get("norm"), 1e-6, offset, "gemma" if offset else "llama")
        call = call._replace(residual=named.get("residual"), norm=norm, gate=gate, block=block)
        if ranks:
            call = call._replace(
                downs=listed("down"), ups=listed("up"), scalings=[0.5 + each for each in range(len(ranks))]
            )
        return (*function(*call._replace(table=named.get("table"), scales=present(*_SCALES))),)

    return matvec


def _sample(
    make: Maker, label: str, rows: int, width: int, *heights: int, has: str = "", **options: Any
) -> Sample:
    """It `has` any of a bias, a norm, a residual, 4-bit codes and nested scales."""
    numbers, octets = partial(make, dtype=torch.float32), partial(make.integers, 256, dtype=torch.uint8)
    shapes = {"norm": (width,), "residual": (rows, heights[0])}
    options |= {name: make(*shape) for name, shape in shapes.items() if name in has}
    for index, rank in enumerate(options.get("ranks", ())):
        if rank:
            options[f"down{index}"] = numbers(rank, width) / width**0.5
            options[f"up{index}"] = numbers(heights[index], rank) / rank**0.5
    if "bias" in has:
        options |= {f"bias{index}": make(height) for index, height in enumerate(heights)}
    x = numbers(rows, width) if options.get("is_autocast") else make(rows, width)
    if "codes" not in has:
        return Sample(label, (x, *(make(height, width) / width**0.5 for height in heights)), options)
    options = {"block": 64, "table": numbers(16) / width**0.5} | options
    for index, blocks in enumerate(height * width // options["block"] for height in heights):
        nested = octets(blocks), numbers(256), numbers(-(-blocks // GROUP)), numbers()
        scales = nested if "nested" in has else [numbers(blocks)]
        options |= {f"{name}{index}": each for name, each in zip(_SCALES, scales, strict=False)}
    return Sample(label, (x, *(octets(height, width // 2) for height in heights)), options)


def _samples(make: Maker) -> Iterator[Sample]:
    yield _sample(make, "plain", 2, 64, 24)
    for rows in (1, 3):
        yield _sample(make, f"three layers, {rows} rows", rows, 150, 20, 7, 9, has="norm, bias")
        yield _sample(
            make, f"a gate, {rows} rows", rows, 72, 19, 19, has="norm, bias", gate="silu", offset=1.0
        )
        yield _sample(make, f"a residual, {rows} rows", rows, 37, 18, has="residual")
        yield _sample(make, f"adapters, {rows} rows", rows, 70, 9, 6, 5, has="norm", ranks=(3, 0, 17))
        yield _sample(make, f"nested scales, {rows} rows", rows, 544, 17, 3, has="codes, nested", block=32)
        yield _sample(
            make,
            f"codes and a gate, {rows} rows",
            rows,
            192,
            5,
            5,
            has="codes, bias",
            gate="silu",
            ranks=(2, 1),
        )
    yield _sample(make, "GELU, 16 rows", 16, 16, 8, 8, has="residual", gate="gelu_tanh")
    yield _sample(make, "many rows", 17, 8, 8)
    yield Sample("fp32 weights", (make(2, 40), make(9, 40, dtype=torch.float32)))
    yield _sample(make, "fp32 activations", 2, 40, 9, has="bias", is_autocast=True)
    yield Sample("transposed", (make(24, 2).T, make(24, 5).T))
    yield Sample("one element in", (make.padded(1, 40, before=1), make(8, 40)))


def _workload(rows: int, width: int, *heights: int, has: str = "", **options: object) -> Workload:
    name = ", ".join(
        filter(None, (f"{rows} x {width} x {'+'.join(map(str, heights))}", has, *map(str, options.values())))
    )
    return Workload(
        name,
        lambda make: _sample(make, "", rows, width, *heights, has=has, **options),
        0 if "codes" in has else width * sum(heights),
        0,
        fixed_bytes=width * sum(heights) * 33 // 64 if "codes" in has else 0,
    )


_LAYER = [
    each
    for rows in (1, 8)
    for each in (
        _workload(rows, 4096, 4096, 1024, 1024, has="norm"),
        _workload(rows, 4096, 14336, 14336, has="norm", gate="silu"),
        _workload(rows, 14336, 4096, has="residual"),
        _workload(rows, 4096, 4096, 1024, 1024, has="norm, codes, nested", ranks=(16, 16, 16)),
        _workload(rows, 4096, 14336, 14336, has="norm, codes, nested", gate="silu", ranks=(16, 16)),
        _workload(rows, 14336, 4096, has="residual", ranks=(16,)),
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
