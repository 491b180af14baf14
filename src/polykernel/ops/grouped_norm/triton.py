"""Plans for the Triton group norm kernels. Forward and backward each read their inputs twice."""

from collections.abc import Sequence

import torch

from ...hardware import Chip, Tile, describe, plan_grid, plan_rows, plan_stages, plan_stream
from ...runtime.plan import Buffer, Plan, buffers_and_strides, vector_width
from ...runtime.triton_launch import launch
from ..modulation.triton import sum_splits
from .layout import Work
from .triton_kernels import group_norm_totals, group_norm_walk

LIMITS = {"live_copies": 10, "thread_elements": 8}
MOST_COLS = 128  # Narrow tiles waste little of a small image, and have few parameters for each thread.
WARPS_PER_CORE, BACKWARD_WARPS_PER_CORE = 32, 24  # As many as have registers at once.


def run(plan: Plan, work: Work) -> None:
    chip, inputs = describe(plan.device), [work.x, work.grad]
    tile = _tile(chip, work)
    block, run = (tile.cols, tile.rows) if work.channels_last else (tile.rows, tile.cols)
    blocks, tiles = work.samples * -(-work.channels // block), -(-work.positions // run)
    warps = BACKWARD_WARPS_PER_CORE if work.grad else WARPS_PER_CORE
    wanted = plan_grid(chip, blocks * tiles, per_core=max(1, warps // tile.warps))
    span = -(-tiles // max(1, wanted // blocks))
    splits = -(-tiles // span)
    buffers, strides = buffers_and_strides(inputs)
    strides.append(work.channels if work.channels_last else work.positions)
    vector = vector_width(buffers, strides)
    positions = work.positions if work.channels_last else work.positions // vector
    sizes = {"CHANNELS": work.channels, "GROUP": work.channels // work.groups}

    def walk(known: Sequence[Buffer | None], results: Sequence[Buffer | None]) -> None:
        applies = known[0] is not None
        launch(
            plan,
            group_norm_walk,
            grid=plan_grid(chip, blocks * splits),
            tile=tile,
            pointers=[*buffers, *((work.weight, work.bias) if applies else (None, None)), *known, *results],
            scalars=[*(stride // vector for stride in strides), positions, span, splits, blocks * splits],
            LAST=work.channels_last,
            SILU=work.silu and applies,
            HALF=(buffers[1] or work.out or work.x.buffer).dtype.itemsize == 2,
            VECTOR=vector,
            STAGES=plan_stages(chip, tile, loaded_bytes=sum(each.dtype.itemsize for each in buffers if each)),
            **sizes,  # type: ignore[arg-type]
        )

    sums = [plan.empty((1, work.samples * splits, work.channels), torch.float32) for _ in range(2)]
    walk([work.grad and work.statistics, None], [None, *sums])
    if work.out:
        means = work.grad and plan.empty(work.statistics.shape, torch.float32)
        groups = work.samples * work.groups
        small = plan_rows(
            chip, width=min(sizes["GROUP"], MOST_COLS), row_stride=work.channels, element_bytes=4, **LIMITS
        )
        launch(
            plan,
            group_norm_totals,
            grid=plan_grid(chip, groups),
            tile=small,
            pointers=[*sums, work.grad and work.weight, means or work.statistics],
            scalars=[work.positions, span, splits, groups, work.eps],
            reads_rows=False,
            RUN=run,
            BACKWARD=work.grad is not None,
            **sizes,  # type: ignore[arg-type]
        )
        walk([work.statistics, means], [work.out, None, None])
    if work.d_weight or work.d_bias:
        sum_splits(plan, [*sums, None], [work.d_bias, work.d_weight, None])


def _tile(chip: Chip, work: Work) -> Tile:
    inputs = [rows for rows in (work.x, work.grad) if rows]
    sizes = {
        "row_stride": max(work.channels, *(rows.stride for rows in inputs)),
        "element_bytes": min(rows.buffer.dtype.itemsize for rows in inputs),
    }
    cols = plan_stream(chip, width=work.channels if work.channels_last else None, **sizes, **LIMITS).cols
    return plan_rows(chip, width=min(cols, MOST_COLS), **sizes, **LIMITS)
