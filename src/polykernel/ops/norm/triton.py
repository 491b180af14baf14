"""Plans for the Triton norm kernels."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ...hardware import Chip, Tile, describe, plan_grid, plan_rows, plan_stages
from ...runtime.plan import VECTOR_BYTES, Buffer, Plan, Rows, buffers_and_strides, vector_width
from ...runtime.triton_launch import launch
from .layout import Backward, Forward
from .triton_kernels import column_sums, norm_backward, norm_forward, wide_norm_backward

FORWARD_LIVE_COPIES = 4
FORWARD_THREAD_ELEMENTS = 64
NARROW_ROW = 256  # Rows this narrow have so many sums to each thread that it should hold half as much.
BACKWARD_LIVE_COPIES = 8
BACKWARD_THREAD_ELEMENTS = 40
CENTRED_THREAD_ELEMENTS = 32  # The bias's running sum takes registers too.
BACKWARD_WARPS_PER_CORE = 8
SUMMED_COLS = 16


def forward(plan: Plan, work: Forward) -> None:
    chip, inputs = describe(plan.device), [work.x, work.residual]
    thread_elements = FORWARD_THREAD_ELEMENTS // (2 if work.width <= NARROW_ROW else 1)
    tile = _tile(chip, work, inputs, FORWARD_LIVE_COPIES, thread_elements)
    grid = plan_grid(chip, tile.count(work.rows, 1))
    _launch_rows(plan, norm_forward, work, tile, grid, inputs, [work.weight, work.bias, work.out, work.total])


def backward(plan: Plan, work: Backward) -> None:
    chip, inputs = describe(plan.device), [work.grad, work.grad_total, work.x]
    centred_elements = CENTRED_THREAD_ELEMENTS * (3 if chip.scarce_registers else 4) // 4
    thread_elements = centred_elements if work.formula.centred else BACKWARD_THREAD_ELEMENTS
    tile = _tile(chip, work, inputs, BACKWARD_LIVE_COPIES, thread_elements)
    gradients = [work.d_weight, work.d_bias]
    per_core = max(1, BACKWARD_WARPS_PER_CORE // tile.warps) if any(gradients) else None
    grid = plan_grid(chip, tile.count(work.rows, 1), per_core=per_core)
    sums = [gradient and plan.empty((grid, work.width), torch.float32) for gradient in gradients]
    kernel, constants = wide_norm_backward, {}
    if work.width <= tile.cols:
        loaded_bytes = sum(rows.buffer.dtype.itemsize for rows in inputs if rows)
        kernel, constants = norm_backward, {"STAGES": plan_stages(chip, tile, loaded_bytes=loaded_bytes)}
    _launch_rows(plan, kernel, work, tile, grid, inputs, [work.weight, work.dx, *sums], **constants)
    for parts, gradient in zip(sums, gradients, strict=True):
        if parts and gradient:
            sum_columns(plan, chip, parts, gradient)


def summing_tile(chip: Chip, width: int) -> Tile:
    # Tall, narrow tiles spread a model's width over all cores; a vast width needs no such help.
    cols = max(SUMMED_COLS, width // (8 * chip.cores))
    return plan_rows(chip, width=cols, row_stride=width, element_bytes=1, live_copies=4, thread_elements=16)


def sum_columns(plan: Plan, chip: Chip, parts: Buffer, out: Buffer) -> None:
    rows, width = parts.shape
    tile = summing_tile(chip, width)
    launch(
        plan,
        column_sums,
        grid=plan_grid(chip, tile.count(1, width)),
        tile=tile,
        pointers=[parts, out],
        scalars=[rows],
        WIDTH=width,
    )


def _element_bytes(work: Forward | Backward, inputs: Sequence[Rows | None]) -> int:
    """Of the input that gets the widest loads. In backward, a half gradient's would spill fp32 rows."""
    if isinstance(work, Backward):
        return work.x.buffer.dtype.itemsize
    return min(rows.buffer.dtype.itemsize for rows in inputs if rows)


def _tile(
    chip: Chip,
    work: Forward | Backward,
    inputs: Sequence[Rows | None],
    live_copies: int,
    thread_elements: int,
) -> Tile:
    width, element_bytes = work.width, _element_bytes(work, inputs)
    row_stride = max(width, *(rows.stride for rows in inputs if rows))
    plan = partial(plan_rows, chip, width=width, row_stride=row_stride, element_bytes=element_bytes)
    tile = plan(live_copies=live_copies, thread_elements=thread_elements)
    if tile.cols < width and element_bytes > 2:
        # A loop over parts of a row keeps sums alive beside its loads, and fp32's then spill.
        # Near a threshold of occupancy the compiler spills a few bytes by choice, so `check` picked these.
        parts = 2 if chip.scarce_registers else 4
        return plan(live_copies=parts * live_copies, thread_elements=thread_elements // parts)
    return tile


def _launch_rows(
    plan: Plan,
    kernel: Any,
    work: Forward | Backward,
    tile: Tile,
    grid: int,
    inputs: Sequence[Rows | None],
    others: Sequence[Buffer | None],
    **constants: Any,
) -> None:
    """With the scalars and constants that every row kernel takes."""
    formula = work.formula
    buffers, strides = buffers_and_strides(inputs)
    vector = min(vector_width(buffers, [work.width, *strides]), VECTOR_BYTES // _element_bytes(work, inputs))
    launch(
        plan,
        kernel,
        grid=grid,
        tile=tile,
        pointers=[*buffers, *others],
        scalars=[*(stride // vector for stride in strides), work.rows, formula.eps, formula.offset],
        WIDTH=work.width,
        CENTRED=formula.centred,
        OFFSET=formula.offset != 0,
        ROUNDS_FIRST=formula.rounds_first,
        VECTOR=vector,
        **constants,
    )
