"""Plans for the Triton modulation kernels. With a norm, tiles are whole rows, as the norms' are."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ...hardware import Chip, Tile, describe, plan_grid, plan_rows, plan_stages, plan_stream
from ...runtime.plan import Buffer, Plan, Rows, vector_width
from ...runtime.triton_launch import launch
from ..norm import triton as norms
from .layout import Backward, Formula, Forward, Tokens, flattened
from .triton_kernels import (
    STATISTICS,
    modulation_backward,
    modulation_forward,
    modulation_statistics,
    sample_sums,
)

# The live copies of a tile, and the most elements of each that a thread holds.
FORWARD, BACKWARD, GATED_BACKWARD, STREAM = (6, 32), (8, 24), (12, 16), (8, 16)
STREAM_WARPS_PER_CORE = 16


def forward(plan: Plan, work: Forward) -> None:
    chip, (samples, tokens, width), statistics = describe(plan.device), work.extent, None
    tile = _tile(chip, work, [work.x, work.branch], FORWARD)
    if work.formula.norm and tile.cols < width:
        if work.total:
            forward(plan, replace(work, formula=Formula(), scale=None, shift=None, out=None))
            work = replace(
                work, x=Tokens(work.total, tokens * width, width), branch=None, gate=None, total=None
            )
        statistics = _statistics(plan, work, tile, work.x, None)
    tiles = samples * tile.count(tokens, width)
    inputs = [work.x, work.branch], [work.gate, work.scale, work.shift]
    sizes = tokens, tile.count(tokens, 1), tiles
    others = [statistics, work.total, work.out]
    _launch(
        plan, modulation_forward, work, tile, tiles, *inputs, others, sizes, NORMS=bool(work.formula.norm)
    )


def backward(plan: Plan, work: Backward) -> None:
    chip, (samples, tokens, width), norm = describe(plan.device), work.extent, work.formula.norm
    matrices = [work.grad, work.grad_total, work.total, work.branch]
    tile = _tile(chip, work, matrices, GATED_BACKWARD if work.gate else BACKWARD)
    is_wide = norm and tile.cols < width
    statistics = _statistics(plan, work, tile, work.total, work.grad) if is_wide else None
    gradients, splits, across = work.wanted[2:], tile.count(tokens, 1), samples * tile.count(1, width)
    sums: Sequence[Buffer | None] = gradients  # A vector for each token has nothing to add up.
    if is_summed := tokens > 1 and any(gradients):
        is_light = (is_wide or not norm) and not (work.gate and work.scale)  # In registers.
        warps = STREAM_WARPS_PER_CORE if is_light else norms.BACKWARD_WARPS_PER_CORE
        splits = max(1, plan_grid(chip, splits * across, per_core=max(1, warps // tile.warps)) // across)
        sums = [each and plan.empty((samples, splits, width), torch.float32) for each in gradients]
    loaded_bytes = sum(each.buffer.dtype.itemsize for each in matrices if each)
    constants: dict[str, Any] = {
        "NORMS": bool(norm),
        "STAGES": plan_stages(chip, tile, loaded_bytes=loaded_bytes),
    }
    parts, others = splits * across, [statistics, *work.wanted[:2], *sums]
    inputs = matrices, [work.gate, work.scale]
    _launch(
        plan, modulation_backward, work, tile, parts, *inputs, others, (tokens, splits, parts), **constants
    )
    if is_summed:
        sum_splits(plan, sums, gradients)


def sum_splits(plan: Plan, sums: Sequence[Buffer | None], gradients: Sequence[Buffer | None]) -> None:
    """From three `[samples, splits, width]` to three `[samples, width]`, of which some may be absent."""
    chip, (samples, splits, width) = describe(plan.device), next(filter(None, sums)).shape
    tile = norms.summing_tile(chip, width)
    grid, pointers = plan_grid(chip, tiles := samples * tile.count(1, width)), [*sums, *gradients]
    launch(plan, sample_sums, grid=grid, tile=tile, pointers=pointers, scalars=[splits, tiles], WIDTH=width)


def _tile(
    chip: Chip, work: Forward | Backward, matrices: Sequence[Tokens | None], of_norm: tuple[int, int]
) -> Tile:
    width, given = work.extent.width, [each for each in matrices if each]
    row_stride = max(width, *(each.stride for each in given))
    sizes = {"row_stride": row_stride, "element_bytes": min(each.buffer.dtype.itemsize for each in given)}
    if work.formula.norm:
        limits = {"live_copies": of_norm[0], "thread_elements": of_norm[1]}
        tile = plan_rows(
            chip, width=width, max_rows=1 if work.extent.tokens == 1 else None, **sizes, **limits
        )
        if width <= tile.cols:
            return tile
    # With statistics in memory, a tile must be part of one row.
    cut = None if work.formula.norm else width
    live_copies, elements = max(STREAM[0], of_norm[0]), STREAM[1]
    return plan_stream(chip, width=cut, **sizes, live_copies=live_copies, thread_elements=elements)


def _statistics(
    plan: Plan, work: Forward | Backward, tile: Tile, x: Tokens | None, grad: Tokens | None
) -> Buffer:
    rows = work.extent.samples * work.extent.tokens
    statistics = plan.empty((rows, STATISTICS.value), torch.float32)
    inputs = [x, grad], [grad and work.scale]
    _launch(plan, modulation_statistics, work, tile, rows, *inputs, [statistics], (work.extent.tokens, rows))
    return statistics


def _launch(
    plan: Plan,
    kernel: Any,
    work: Forward | Backward,
    tile: Tile,
    tiles: int,
    matrices: Sequence[Tokens | None],
    vectors: Sequence[Rows | None],
    others: Sequence[Buffer | None],
    sizes: Sequence[int],
    **constants: Any,
) -> None:
    (norm, eps, offset), width = work.formula, work.extent.width
    buffers, strides = flattened(matrices, vectors)
    vector = vector_width(buffers, [width, *strides])
    launch(
        plan,
        kernel,
        grid=plan_grid(describe(plan.device), tiles),
        tile=tile,
        pointers=[*buffers, *others],
        scalars=[*(stride // vector for stride in strides), *sizes, eps, offset],
        WIDTH=width,
        CENTRED=norm == "layer",
        VECTOR=vector,
        **constants,
    )
