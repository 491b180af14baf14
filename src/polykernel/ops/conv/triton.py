"""Backward is one pass too, which makes the sums again."""

from typing import Any

import torch

from ...hardware import Tile, describe, plan_grid
from ...hardware.tiling import ceil_power_of_two
from ...runtime.plan import Buffer, Plan, Rows
from ...runtime.triton_launch import launch
from .._documents import documents_in, slots_in
from .._plans import mapped, planned
from . import triton_kernels

CHUNK, THREAD_COLS, WARPS, STEP_COLS = 64, 4, 4, 128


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
    _launch(plan, triton_kernels.convolve, plan.rows(x), weight, [bias, result, cu_seqlens], silu)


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
    (width, taps), d_x = weight.shape, plan.empty(x.shape, x.dtype)
    parts = plan.empty((slots_in(x, cu_seqlens, CHUNK), taps + 1, width), torch.float32)
    _launch(
        plan,
        triton_kernels.convolve_backward,
        plan.rows(x),
        weight,
        [bias, grad, d_x, parts, cu_seqlens],
        silu,
    )
    return d_x, parts


def _launch(plan: Plan, kernel: Any, x: Rows, weight: Buffer, others: list[Any], silu: bool) -> None:
    chip, (width, taps), cu_seqlens = describe(plan.device), weight.shape, others[-1]
    cols = max(chip.warp_width, 32) * THREAD_COLS
    warps = min(WARPS, chip.max_warps, ceil_power_of_two(-(-width // cols)))
    cols = min(cols * warps, ceil_power_of_two(width))
    tiles = slots_in(x.buffer, cu_seqlens, CHUNK) * -(-width // cols)
    launch(
        plan,
        kernel,
        grid=plan_grid(chip, tiles),
        tile=Tile(1, cols, warps, 4 * 24 * cols, "the taps and a few tokens of some channels"),
        pointers=[x.buffer, weight, *others],
        scalars=[tiles, x.buffer.shape[1], documents_in(x.buffer, cu_seqlens)],
        flush_subnormals=x.buffer.dtype != torch.float32,
        reads_rows=False,
        STRIDE=x.stride,
        WIDTH=width,
        TAPS=taps,
        SILU=silu,
        CHUNK=CHUNK,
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
