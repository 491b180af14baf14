"""A row's scale comes with its cast. Any other takes a pass over the matrices first."""

from collections.abc import Sequence
from dataclasses import replace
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
from .reference import E4M3, MULTIPLE

# A program's rows, columns and warps.
SCALING, CASTING, SMALL = (16, 256, 2), (64, 128, 8), (16, 64, 1)
SPAN = 64


def by_columns(matrices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    scales = matrices[0].new_zeros((1, matrices[0].shape[1]), dtype=torch.float32)
    return _by_columns([*matrices], scales), scales


def side_by_side(matrices: Sequence[Tensor], with_transpose: bool) -> tuple[Tensor, ...]:
    width, rows = sum(each.shape[1] for each in matrices) * with_transpose, matrices[0].shape[0]
    scales = matrices[0].new_zeros((width + rows, 1), dtype=torch.float32)
    codes = _side_by_side([*matrices], scales, with_transpose)
    if not with_transpose:
        return codes[0], scales
    of_columns, of_rows = scales.split_with_sizes((width, rows))
    return codes[0], of_rows, codes[1], of_columns


def _as_bits(buffer: Buffer | None) -> Buffer | None:
    """The results are allocated as the GEMM takes them, since each view would cost the host a call."""
    return buffer and replace(buffer, dtype=torch.uint8 if buffer.dtype is E4M3 else torch.int32)


@planned
def by_rows(plan: Plan, x: Buffer, transposed: bool) -> tuple[Buffer, Buffer]:
    chip, given, (rows, width) = describe(plan.device), plan.rows(x), x.shape
    codes = plan.empty((width, rows), E4M3, (1, width)) if transposed else plan.empty(x.shape, E4M3)
    scales = plan.empty((1, rows) if transposed else (rows, 1), torch.float32)
    sizes = {"width": min(width, 4096), "element_bytes": x.dtype.itemsize}
    launch(
        plan,
        triton_kernels.cast_rows,
        grid=plan_grid(chip, rows),
        tile=plan_rows(chip, **sizes, max_rows=1, row_stride=0, live_copies=4, thread_elements=16),
        pointers=[given.buffer, _as_bits(codes), _as_bits(scales)],
        scalars=[rows],
        WIDTH=width,
        STRIDE=given.stride,
        NATIVE=chip.has_fp8 and not interpreting(),
    )
    return codes, scales


@planned
def _by_columns(plan: Plan, matrices: list[Buffer], scales: Buffer) -> Buffer:
    *starts, rows = accumulate((each.shape[0] for each in matrices), initial=0)
    padded = rows + -rows % MULTIPLE
    codes = plan.empty((padded, matrices[0].shape[1]), E4M3, (1, padded))
    _cast(plan, [(x, None, scales, None, codes.shifted(at)) for x, at in zip(matrices, starts, strict=True)])
    return codes


@planned
def _side_by_side(plan: Plan, matrices: list[Buffer], scales: Buffer, with_transpose: bool) -> list[Buffer]:
    (*starts, width), rows = accumulate((each.shape[1] for each in matrices), initial=0), matrices[0].shape[0]
    codes, padded = plan.empty((rows, width), E4M3), rows + -rows % MULTIPLE
    transposed = plan.empty((width, padded), E4M3) if with_transpose else None
    parts = [
        (
            x,
            scales.shifted(width * with_transpose),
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
            pointers=[x.buffer, *map(_as_bits, parts[index][1 : 3 + len(strides)])],
            scalars=[height, tiles, *strides],
            WIDTH=width,
            STRIDE=x.stride,
            **constants,
        )

    for index in range(len(parts)):
        run(triton_kernels.raise_scales, index, SCALING, SPAN, SPAN=SPAN)
    for index in reversed(range(len(parts))):
        strides = (max(each.strides) // MULTIPLE if each else 0 for each in parts[index][3:])
        run(
            triton_kernels.cast_tiles, index, CASTING, 0, *strides, NATIVE=chip.has_fp8 and not interpreting()
        )
