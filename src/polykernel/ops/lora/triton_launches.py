"""The launches that the adapters' plans are made of."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...hardware import describe, plan_gemm, plan_grid
from ...hardware.chips import GemmTile
from ...hardware.planner import plan_adapter
from ...runtime.plan import Buffer, Plan, vector_width
from ...runtime.triton_launch import launch
from . import triton_kernels
from .fused import MOST_ADAPTERS, Sizes

Buffers = Sequence[Buffer | None]

PROGRAMS_PER_CORE, FEWEST_STEPS = 2, 4
CORES_PER_SPLIT, FEWEST_ROWS = 16, 256
SUM_ROWS, SUM_COLS = 8, 256


def shrink(
    plan: Plan, sizes: Sizes, factors: Buffer, inputs: Sequence[Buffer], masks: Buffers, *, is_up: bool
) -> Buffer:
    (rows, width), total = inputs[0].shape, sizes.rank * len(sizes.heights)
    gemm = plan_adapter(describe(plan.device), rank := total // len(inputs), "shrink")
    parts = narrow_parts(plan, gemm, rows, width, total, 1 / (sum(each.shape[1] for each in inputs) // width))
    for own, before in _together(plan, inputs):
        launch_tiles(
            plan,
            triton_kernels.shrink,
            gemm,
            tiles=len(inputs[own]) * parts.shape[0] * -(-rows // gemm.rows),
            pointers=[
                *three(inputs[own]),
                *three(masks[own]),
                factors.shifted(rank * before),
                parts.shifted(rank * own.start),
            ],
            scalars=[rows, parts.shape[0]],
            **numbered("WIDTH", [each.shape[1] for each in inputs[own]]),
            COUNT=len(inputs[own]),
            NARROW=total,
            RANK=rank,
            IS_UP=is_up,
        )
    return summed(plan, parts, [(rows, total)], factors.dtype, grain=total)[0]


def expand(
    plan: Plan,
    outputs: Sequence[Buffer],
    biases: Buffers,
    mask: Buffer | None,
    narrow: Buffer,
    factors: Buffer,
    rank: int,
    *,
    is_up: bool,
    adds: bool = False,
) -> None:
    gemm, widths = plan_adapter(describe(plan.device), rank, "expand"), [each.shape[1] for each in outputs]
    strips, (rows, total) = sum(-(-width // gemm.cols) for width in widths), narrow.shape
    # Left to itself, that compiler spills with most of the registers unused.
    is_crowded = adds and is_up and describe(plan.device).scarce_registers
    launch_tiles(
        plan,
        triton_kernels.expand,
        gemm,
        tiles=strips * -(-rows // gemm.rows),
        pointers=[*three(outputs), *three(biases), mask, narrow, factors],
        scalars=[rows, strips],
        registers=128 if is_crowded else None,
        reads_rows=False,
        **numbered("WIDTH", widths),
        NARROW=total,
        RANK=rank,
        IS_UP=is_up,
        ADDS=adds,
    )


def outer(
    plan: Plan,
    inputs: Sequence[Buffer],
    masks: Buffers,
    narrow: Buffer,
    parts: Buffer,
    scales: Sequence[float] | None,
) -> None:
    """The gradients of the `up`s, which have `scales`, or of the `down`s."""
    (rows, total), narrow = narrow.shape, plan.contiguous(narrow)
    gemm = plan_adapter(describe(plan.device), rank := total // len(inputs), "outer")
    for own, before in _together(plan, inputs):
        widths = [each.shape[1] for each in inputs[own]]
        strips = sum(-(-width // gemm.cols) for width in widths)
        launch_tiles(
            plan,
            triton_kernels.outer_products,
            gemm,
            tiles=strips * parts.shape[0],
            pointers=[
                *three(inputs[own]),
                *three(masks[own]),
                narrow.shifted(rank * own.start),
                parts.shifted(rank * before),
            ],
            scalars=[*three((scales or ())[own], 1.0), rows, parts.shape[0], strips],
            PART=parts.shape[1],
            **numbered("WIDTH", widths),
            NARROW=total,
            RANK=rank,
            IS_UP=scales is not None,
        )


def _together(plan: Plan, inputs: Sequence[Buffer]) -> Iterator[tuple[slice, int]]:
    """The inputs of each launch, and the widths of those before them in all."""
    count = len(inputs) if describe(plan.device).selects_pointers else 1
    for first in range(0, len(inputs), count):
        yield slice(first, first + count), sum(each.shape[1] for each in inputs[:first])


def launch_tiles(
    plan: Plan, kernel: Any, gemm: GemmTile, *, tiles: int, scalars: list[Any], **rest: Any
) -> None:
    grid = plan_grid(describe(plan.device), tiles)
    launch(
        plan,
        kernel,
        grid=grid,
        tile=plan_gemm(gemm),
        stages=gemm.stages,
        scalars=[*scalars, tiles],
        RANKS=gemm.depth,
        **rest,
    )


def narrow_parts(plan: Plan, gemm: GemmTile, rows: int, width: int, total: int, share: float) -> Buffer:
    """For sums over the width, in enough splits to fill the chip `share` times."""
    wanted = int(describe(plan.device).cores * PROGRAMS_PER_CORE * share) // -(-rows // gemm.rows)
    return plan.empty((max(1, min(wanted, width // (FEWEST_STEPS * gemm.cols))), rows * total), torch.float32)


def gradient_parts(plan: Plan, rows: int, size: int) -> Buffer:
    """For sums over the rows."""
    most = max(2, describe(plan.device).cores // CORES_PER_SPLIT)
    return plan.empty((min(most, -(-rows // FEWEST_ROWS)), size), torch.float32)


def summed(
    plan: Plan, parts: Buffer, shapes: Sequence[tuple[int, int]], dtype: torch.dtype, grain: int = 0
) -> list[Buffer]:
    """Where a size follows the number of tokens, only its `grain` may choose the kernel."""
    chip, outputs = describe(plan.device), [plan.empty(shape, dtype) for shape in shapes]
    vector = vector_width([parts], [grain, *(each.numel for each in outputs)])
    tile = plan_gemm(GemmTile(SUM_ROWS, SUM_COLS, 1, 1, 2))
    tiles, absent = sum(tile.count(1, each.numel) for each in outputs), 2 * MOST_ADAPTERS - len(outputs)
    launch(
        plan,
        triton_kernels.sum_parts,
        grid=plan_grid(chip, tiles),
        tile=tile,
        pointers=[parts, *outputs, *[None] * absent],
        scalars=[*(each.numel // vector for each in outputs), *[0] * absent, parts.shape[0], tiles],
        VECTOR=vector,
    )
    return outputs


def three(values: Sequence[Any], absent: object = None) -> list[Any]:
    return [*values, *[absent] * (MOST_ADAPTERS - len(values))]


def numbered(name: str, sizes: Sequence[int]) -> dict[str, Any]:
    return {f"{name}{place}": size for place, size in enumerate(three(sizes, 0))}
