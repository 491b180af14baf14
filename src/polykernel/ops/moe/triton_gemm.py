"""Plans for the grouped GEMMs."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from ...hardware import describe, plan_gemm, plan_grid, plan_grouped
from ...hardware.planner import SMALLEST_SIDE
from ...hardware.tiling import ceil_power_of_two
from ...runtime.plan import Buffer, Plan
from ...runtime.triton_launch import launch
from .._plans import planned
from . import triton_gemm_kernels as kernels
from .layout import SORTED

MOST_SCANNED = 256
WeightBuffers = tuple[Buffer, Buffer | None, Buffer | None]


@planned
def multiply(
    plan: Plan, x: Buffer, source: int, weights: WeightBuffers, order: Sequence[Buffer], transposed: bool
) -> Buffer:
    (weight, scales, bias), (offsets, gather, _) = weights, order
    chip, slots, (experts, width, terms) = describe(plan.device), gather.shape[0], weight.shape
    if scales is not None or weight.strides[1] != 1:
        weight = plan.unit_stride(weight)
    strides = weight.strides[1:]
    if scales is not None:
        terms *= 2
    if transposed:
        width, terms, strides = terms, width, strides[::-1]
    gemm = plan_grouped(
        chip,
        rows_per_expert=slots / experts,
        width=width,
        element_bytes=x.dtype.itemsize,
        packed=bool(scales),
    )
    if weight.dtype.itemsize > x.dtype.itemsize:  # Its tiles must fit the same room.
        gemm = replace(gemm, depth=max(gemm.depth // 2, SMALLEST_SIDE))
    # Each expert that has rows, and the padding, may end in a tile that is not full.
    row_tiles = min(slots, slots // gemm.rows + experts + 1)
    tiles, out = row_tiles * -(-width // gemm.cols), plan.empty((slots, width), x.dtype)
    in_bf16 = x.dtype == torch.bfloat16 and chip.grouped.decodes_in_bf16
    extras = [scales and plan.contiguous(scales), bias and plan.contiguous(bias)]
    launch(
        plan,
        kernels.grouped_gemm,
        grid=plan_grid(chip, tiles),
        tile=plan_gemm(gemm),
        stages=gemm.stages,
        pointers=[plan.contiguous(x), None if source == SORTED else gather, weight, *extras, offsets, out],
        scalars=[slots, tiles],
        SOURCE=source,
        EXPERTS=experts,
        WIDTH=width,
        TERMS=terms,
        EXPERT_STRIDE=weight.strides[0],
        COL_STRIDE=strides[0],
        TERM_STRIDE=strides[1],
        PACKS_COLS=transposed and scales is not None,
        IN_BF16=scales is not None and in_bf16,
        DEPTH=gemm.depth,
        SCANNED=min(ceil_power_of_two(experts + 1), MOST_SCANNED),
    )
    return out


@planned
def outer_sums(plan: Plan, left: Buffer, right: Buffer, offsets: Buffer) -> Buffer:
    chip, experts, height, width = describe(plan.device), offsets.shape[0] - 1, left.shape[1], right.shape[1]
    gemm = plan_grouped(chip, rows_per_expert=math.inf, width=width, element_bytes=left.dtype.itemsize)
    tile, out = plan_gemm(gemm), plan.empty((experts, height, width), left.dtype)
    tiles = experts * tile.count(height, width)
    launch(
        plan,
        kernels.outer_sums,
        grid=plan_grid(chip, tiles),
        tile=tile,
        stages=gemm.stages,
        pointers=[plan.contiguous(left), plan.contiguous(right), offsets, out],
        scalars=[tiles],
        HEIGHT=height,
        WIDTH=width,
        DEPTH=gemm.depth,
    )
    return out
