"""The filled slots are split among programs, whose results a second kernel adds up."""

from collections.abc import Sequence
from typing import Any

import torch

from ...hardware import Tile, describe, plan_decode_attention, plan_gemm, plan_grid
from ...hardware.planner import SMALLEST_SIDE
from ...hardware.tiling import ceil_power_of_two
from ...runtime.plan import Buffer, Plan
from ...runtime.triton_launch import launch
from . import triton_kernels
from .reference import Rotary

MOST_SPLITS, PROGRAMS_PER_CORE = 32, 2


def run(
    plan: Plan,
    result: Buffer,
    inputs: Sequence[Any],
    window: int,
    scale: float,
    rotary: Rotary,
    overlaps: bool,
) -> None:
    chip, (keys, _, _, real, cos) = describe(plan.device), inputs[3:8]
    (rows, heads, value_dim), (_, kv_heads, capacity, dim) = result.shape, keys.shape
    dims, value_dims = (max(ceil_power_of_two(each), SMALLEST_SIDE) for each in (dim, value_dim))
    itemsize = max(keys.dtype.itemsize, result.dtype.itemsize)
    gemm = plan_decode_attention(chip, dim=max(dims, value_dims), element_bytes=itemsize)
    window, groups = min(window or capacity, capacity), rows * kv_heads * -(-heads // kv_heads // gemm.rows)
    splits = max(1, min(MOST_SPLITS, -(-window // gemm.cols), PROGRAMS_PER_CORE * chip.cores // groups))
    parts = plan.empty((rows, heads, splits, value_dim), torch.float32)
    peaks, sums = (plan.empty((rows, heads, splits), torch.float32) for _ in range(2))
    strides = real.shape[1] if real else 0, cos.shape[1] if cos and cos.shape[0] > 1 else 0
    launch(
        plan,
        triton_kernels.decode_attention,
        grid=plan_grid(chip, groups * splits),
        tile=plan_gemm(gemm),
        pointers=[*inputs[:-1], result, parts, peaks, sums],
        scalars=[*strides, capacity, window, splits, groups * splits, scale, rotary.eps, rotary.offset],
        overlaps=overlaps,
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        VALUE_DIM=value_dim,
        DIMS=dims,
        VALUE_DIMS=value_dims,
        ROTARY=cos.shape[1] if cos else 0,
        INTERLEAVED=rotary.interleaved,
        OFFSET=bool(rotary.offset),
        ROUNDS_FIRST=rotary.casting == "llama",
    )
    # One warp needs next to no shared memory, and so overlaps best with `matvec`.
    warps = max(value_dims // 128, 1) if chip.has_pdl else min(4, chip.max_warps)
    launch(
        plan,
        triton_kernels.join_splits,
        grid=plan_grid(chip, rows * heads),
        tile=Tile(MOST_SPLITS, value_dims, warps, MOST_SPLITS * value_dims * 4, "all splits of a head"),
        pointers=[parts, peaks, sums, inputs[-1], result],
        scalars=[splits, rows * heads],
        overlaps=overlaps,
        reads_rows=False,
        HEADS=heads,
        VALUE_DIM=value_dim,
    )
