"""Each tap loads its own shifted tile, which the cache has from the others."""

from typing import Any

import torch

from ...hardware import Tile, describe, plan_grid
from ...hardware.tiling import ceil_power_of_two
from ...runtime.plan import VECTOR_BYTES, Buffer, Plan, Rows
from ...runtime.triton_launch import launch
from .._documents import documents_in, slots_in
from .._plans import mapped, planned
from . import triton_kernels

CHUNK, ROWS_PER_WARP, STEP_COLS = 64, 2, 128


def forward(
    plan: Plan,
    result: Buffer,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    cu_seqlens: Buffer | None,
    silu: bool,
) -> None:
    weight, bias, cu_seqlens = mapped(plan.contiguous, Buffer, (weight, bias, cu_seqlens))
    _launch(
        plan, triton_kernels.convolve, plan.rows(x), weight, [bias, result, cu_seqlens], SILU=silu, BACKWARD=0
    )


@planned
def backward(
    plan: Plan,
    grad: Buffer,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    cu_seqlens: Buffer | None,
    silu: bool,
) -> tuple[Buffer, Buffer]:
    """The input's gradient, and by chunk those of the taps and the bias."""
    grad, weight, bias, cu_seqlens = mapped(plan.contiguous, Buffer, (grad, weight, bias, cu_seqlens))
    (width, taps), d_x, d_sums = (
        weight.shape,
        plan.empty(x.shape, x.dtype),
        plan.empty(x.shape, x.dtype) if silu else None,
    )
    parts = plan.empty((slots_in(x, cu_seqlens, CHUNK), taps + 1, width), torch.float32)
    pointers = [bias, grad, d_sums, parts, cu_seqlens]
    _launch(
        plan,
        triton_kernels.filter_gradients,
        plan.rows(x),
        weight,
        pointers,
        1,
        TERMS=ceil_power_of_two(taps),
    )
    _launch(
        plan,
        triton_kernels.convolve,
        plan.rows(d_sums or grad),
        weight,
        [None, d_x, cu_seqlens],
        SILU=False,
        BACKWARD=1,
    )
    return d_x, parts


def _launch(
    plan: Plan,
    kernel: Any,
    x: Rows,
    weight: Buffer,
    others: list[Any],
    rows: int = ROWS_PER_WARP,
    **constants: Any,
) -> None:
    chip, (width, taps), cu_seqlens = describe(plan.device), weight.shape, others[-1]
    cols, warps = (
        min(max(chip.warp_width, 32) * VECTOR_BYTES // x.buffer.dtype.itemsize, ceil_power_of_two(width)),
        min(4, chip.max_warps),
    )
    rows = rows * warps if chip.warp_width > 1 else CHUNK // 8
    tiles = slots_in(x.buffer, cu_seqlens, CHUNK) * -(-width // cols)
    launch(
        plan,
        kernel,
        grid=plan_grid(chip, tiles),
        tile=Tile(rows, cols, warps, 4 * (taps + 2) * rows * cols, "a few tokens for each warp"),
        pointers=[x.buffer, weight, *others],
        scalars=[tiles, x.buffer.shape[1], documents_in(x.buffer, cu_seqlens)],
        STRIDE=x.stride,
        WIDTH=width,
        TAPS=taps,
        CHUNK=CHUNK,
        **constants,
    )


def step(
    plan: Plan, result: Buffer, x: Buffer, state: Buffer, weight: Buffer, bias: Buffer | None, silu: bool
) -> None:
    chip, rows, (count, kept, width) = describe(plan.device), plan.rows(x), state.shape
    tokens = ceil_power_of_two(kept + 1)
    launch(
        plan,
        triton_kernels.convolve_step,
        grid=plan_grid(chip, tiles := count * -(-width // STEP_COLS)),
        tile=Tile(
            tokens, STEP_COLS, min(4, chip.max_warps), 4 * tokens * STEP_COLS, "all tokens of some channels"
        ),
        pointers=[rows.buffer, state, plan.contiguous(weight), bias and plan.contiguous(bias), result],
        scalars=[tiles],
        reads_rows=False,
        STRIDE=rows.stride,
        **dict[str, Any](zip(("ROW_STRIDE", "TOKEN_STRIDE", "CHANNEL_STRIDE"), state.strides, strict=True)),
        WIDTH=width,
        TAPS=weight.shape[1],
        KEPT=kept,
        SILU=silu,
    )
