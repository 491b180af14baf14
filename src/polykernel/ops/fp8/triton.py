"""A row's scale comes with its cast. Any other takes a pass over the matrices first."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from ...hardware import Tile, describe, plan_grid, plan_rows
from ...hardware.tiling import budget_bytes
from ...runtime.backends import interpreting
from ...runtime.plan import Buffer, Plan
from ...runtime.triton_launch import launch
from .._plans import planned
from ..activation import triton as activation
from ..activation.layout import Formula, Grid, halves_of
from . import triton_kernels
from .reference import E4M3, MULTIPLE

# A program's rows, columns and warps.
CASTING, SMALL = (64, 128, 8), (16, 64, 1)
# Those and its span, by whether rows need scales as well as columns.
SCALING = {True: ((16, 256, 2), 64), False: ((16, 512, 4), 128)}
CLEARING = Tile(1, 512, 2, 2048, "a few scales")
# A matrix, its rows' and columns' scales, and its places in the two results.
Part = tuple[Any, ...]


@planned
def for_forward(plan: Plan, x: Buffer, weights: Sequence[Buffer]) -> list[Buffer]:
    return [*_by_rows(plan, x, False), *(each for w in weights for each in _by_rows(plan, w, True))]


@planned
def for_gated(plan: Plan, formula: Formula, factors: Sequence[Buffer], weight: Buffer) -> list[Buffer]:
    gate, up = halves_of(plan, formula, factors[0]) if formula.packed else map(plan.rows, factors)
    chip, (rows, width) = describe(plan.device), factors[0].shape
    width //= 2 if formula.packed else 1
    sizes = {"width": width, "element_bytes": gate.buffer.dtype.itemsize}
    tile = plan_rows(chip, **sizes, max_rows=1, row_stride=0, live_copies=4, thread_elements=16)
    if tile.cols < width:
        product = plan.empty((rows, width), gate.buffer.dtype)
        grid = Grid(rows, width, flat=False, grain=width)
        activation.run(plan, "forward", formula, grid, [gate, up, plan.rows(product)])
        return [*_by_rows(plan, product, False), *_by_rows(plan, weight, True)]
    codes, scales = plan.empty((rows, width), E4M3), plan.empty((rows, 1), torch.float32)
    launch(
        plan,
        triton_kernels.cast_gated_rows,
        grid=plan_grid(chip, rows),
        tile=tile,
        pointers=[gate.buffer, up.buffer, _as_bits(codes), _as_bits(scales)],
        scalars=[rows],
        flush_subnormals=formula.function == "gelu",
        WIDTH=width,
        GATE_STRIDE=gate.stride,
        UP_STRIDE=up.stride,
        FUNCTION=formula.function,
        NATIVE=chip.has_fp8 and not interpreting(),
    )
    return [codes, scales, *_by_rows(plan, weight, True)]


@planned
def for_backward(
    plan: Plan, right: Sequence[Buffer], left: Sequence[Buffer], with_transpose: bool
) -> list[Buffer]:
    *starts, height = accumulate((each.shape[0] for each in right), initial=0)
    padded, width = height + -height % MULTIPLE, right[0].shape[1]
    codes, scales = plan.empty((padded, width), E4M3, (1, padded)), plan.empty((1, width), torch.float32)
    is_lone = len(left) == 1 and not with_transpose
    found, parts = _side_by_side(plan, left, with_transpose) if left and not is_lone else ([], [])
    _clear(plan, [scales, *found[1::2]])
    _cast(plan, parts)
    _cast(plan, [(x, None, scales, None, codes.shifted(at)) for x, at in zip(right, starts, strict=True)])
    return [codes, scales, *(_by_rows(plan, left[0], False) if is_lone else found)]


def _as_bits(buffer: Buffer | None) -> Buffer | None:
    """The results are allocated as the GEMM takes them, since each view would cost the host a call."""
    return buffer and replace(buffer, dtype=torch.uint8 if buffer.dtype is E4M3 else torch.int32)


def _by_rows(plan: Plan, x: Buffer, transposed: bool) -> tuple[Buffer, Buffer]:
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


def _side_by_side(
    plan: Plan, matrices: Sequence[Buffer], with_transpose: bool
) -> tuple[list[Buffer], list[Part]]:
    """The results, and what `_cast` must do for them."""
    (*starts, width), rows = accumulate((each.shape[1] for each in matrices), initial=0), matrices[0].shape[0]
    codes, scales = plan.empty((rows, width), E4M3), plan.empty((rows, 1), torch.float32)
    placed, padded = zip(matrices, starts, strict=True), rows + -rows % MULTIPLE
    if not with_transpose:
        return [codes, scales], [(x, scales, None, codes.shifted(at), None) for x, at in placed]
    transposed, of_columns = plan.empty((width, padded), E4M3), plan.empty((width, 1), torch.float32)
    return [codes, scales, transposed, of_columns], [
        (x, scales, of_columns.shifted(at), codes.shifted(at), transposed.shifted(at * padded))
        for x, at in placed
    ]


def _clear(plan: Plan, scales: Sequence[Buffer]) -> None:
    """Up to three."""
    counts, absent = [each.numel for each in scales], 3 - len(scales)
    tiles = -(-max(counts) // CLEARING.cols)
    launch(
        plan,
        triton_kernels.clear_scales,
        grid=plan_grid(describe(plan.device), tiles),
        tile=CLEARING,
        pointers=[*map(_as_bits, scales), *[None] * absent],
        scalars=[*counts, *[0] * absent, tiles],
        reads_rows=False,
    )


def _cast(plan: Plan, parts: Sequence[Part]) -> None:
    chip, matrices = describe(plan.device), [plan.rows(each[0]) for each in parts]

    def run(
        kernel: Any, index: int, sizes: tuple[int, int, int], span: int, *strides: int, **constants: Any
    ) -> None:
        (rows, cols, warps), x = sizes if chip.warp_width > 1 else SMALL, matrices[index]
        rows = min(rows, budget_bytes(chip) // (16 * cols))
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

    for index, (_, of_rows, *_) in enumerate(parts):
        sizes, span = SCALING[of_rows is not None]
        run(triton_kernels.raise_scales, index, sizes, span, SPAN=span)
    for index in reversed(range(len(parts))):
        strides = (max(each.strides) // MULTIPLE if each else 0 for each in parts[index][3:])
        run(
            triton_kernels.cast_tiles, index, CASTING, 0, *strides, NATIVE=chip.has_fp8 and not interpreting()
        )
