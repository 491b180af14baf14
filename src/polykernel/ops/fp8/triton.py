"""A row's scale comes with its cast. Any other takes a pass over the matrices first."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...hardware import Tile, describe, plan_grid, plan_rows
from ...runtime.backends import interpreting
from ...runtime.plan import Buffer, Plan
from ...runtime.triton_launch import launch
from .._plans import planned
from . import triton_kernels
from .reference import MULTIPLE

# A program's rows, columns and warps.
SCALING, CASTING, SMALL = (16, 256, 2), (64, 128, 8), (16, 64, 1)
SPAN = 64


def by_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = _by_rows(x)
    return codes, scales.view(torch.float32)


def by_columns(matrices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    scales = matrices[0].new_zeros(matrices[0].shape[1], dtype=torch.int32)
    return _by_columns([*matrices], scales), scales.view(torch.float32)


def side_by_side(matrices: Sequence[Tensor], with_columns: bool) -> tuple[Tensor, ...]:
    width, rows = sum(each.shape[1] for each in matrices) * with_columns, len(matrices[0])
    scales = matrices[0].new_zeros(width + rows, dtype=torch.int32)
    codes, found = _side_by_side([*matrices], scales, with_columns), scales.view(torch.float32)
    return codes[0], found[width:], *((codes[1], found[:width]) if with_columns else ())


@planned
def _by_rows(plan: Plan, x: Buffer) -> tuple[Buffer, Buffer]:
    chip, given, (rows, width) = describe(plan.device), plan.rows(x), x.shape
    codes, scales = plan.empty(x.shape, torch.uint8), plan.empty((rows,), torch.int32)
    sizes = {"width": min(width, 4096), "element_bytes": x.dtype.itemsize}
    launch(
        plan,
        triton_kernels.cast_rows,
        grid=plan_grid(chip, rows),
        tile=plan_rows(chip, **sizes, max_rows=1, row_stride=0, live_copies=4, thread_elements=16),
        pointers=[given.buffer, codes, scales],
        scalars=[rows],
        WIDTH=width,
        STRIDE=given.stride,
        NATIVE=chip.has_fp8 and not interpreting(),
    )
    return codes, scales


@planned
def _by_columns(plan: Plan, matrices: list[Buffer], scales: Buffer) -> Buffer:
    *starts, rows = accumulate((each.shape[0] for each in matrices), initial=0)
    codes = plan.empty((matrices[0].shape[1], rows + -rows % MULTIPLE), torch.uint8)
    _cast(plan, [(x, None, scales, None, codes.shifted(at)) for x, at in zip(matrices, starts, strict=True)])
    return codes


@planned
def _side_by_side(plan: Plan, matrices: list[Buffer], scales: Buffer, with_columns: bool) -> list[Buffer]:
    (*starts, width), rows = accumulate((each.shape[1] for each in matrices), initial=0), matrices[0].shape[0]
    codes, padded = plan.empty((rows, width), torch.uint8), rows + -rows % MULTIPLE
    transposed = plan.empty((width, padded), torch.uint8) if with_columns else None
    parts = [
        (
            x,
            scales.shifted(width * with_columns),
            transposed and scales.shifted(at),
            codes.shifted(at),
            transposed and transposed.shifted(at * padded),
        )
        for x, at in zip(matrices, starts, strict=True)
    ]
    _cast(plan, parts)
    return [codes, transposed] if transposed else [codes]


def _cast(plan: Plan, parts: Sequence[tuple[Any, ...]]) -> None:
    """Each part is a matrix, its rows' and columns' scales, and its places in the two results."""
    chip, matrices = describe(plan.device), [plan.rows(each[0]) for each in parts]

    def run(
        kernel: Any, index: int, sizes: tuple[int, int, int], span: int, *strides: int, **constants: Any
    ) -> None:
        (rows, cols, warps), x = sizes if chip.warp_width > 1 else SMALL, matrices[index]
        height, width = x.buffer.shape
        tiles = -(-height // (span or rows)) * -(-width // cols)
        launch(
            plan,
            kernel,
            grid=plan_grid(chip, tiles),
            tile=Tile(rows, cols, warps, 16 * rows * cols, "a block and its codes"),
            pointers=[x.buffer, *parts[index][1 : 3 + len(strides)]],
            scalars=[height, tiles, *strides],
            WIDTH=width,
            STRIDE=x.stride,
            **constants,
        )

    for index in range(len(parts)):
        run(triton_kernels.raise_scales, index, SCALING, SPAN, SPAN=SPAN)
    for index in reversed(range(len(parts))):
        strides = (each.strides[0] // MULTIPLE if each else 0 for each in parts[index][3:])
        run(
            triton_kernels.cast_tiles, index, CASTING, 0, *strides, NATIVE=chip.has_fp8 and not interpreting()
        )
