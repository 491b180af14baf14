"""Plans for the core's GEMMs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from ...hardware import GemmTile, describe, plan_gemm
from ...runtime.plan import Blocks, Buffer, Plan
from ...runtime.triton_launch import launch
from .._plans import planned
from . import triton_kernels

BAND = 16


@planned
def gated(
    plan: Plan, function: str, x: Buffer, first: Buffer, second: Buffer, up_is_first: bool, keeps: bool
) -> list[Buffer]:
    """The activation, and if it `keeps` them the products. `first` has the lower address."""
    tile, width = _tile(plan), first.shape[0]
    results = [plan.empty((*x.shape[:-1], width), x.dtype) for _ in range(3 if keeps else 1)]
    blocks = [_blocks(x, tile.rows, tile.depth), Blocks(first, (2, tile.cols // 2, tile.depth), second)]
    blocks += (_blocks(each, tile.rows, tile.cols // 2) for each in results)
    scalars = [-(-x.extent[0] // tile.rows), -(-width // (tile.cols // 2)), int(up_is_first)]
    _launch(plan, triton_kernels.gated_gemm, blocks, scalars, FUNCTION=function, TERMS=x.shape[-1])
    return results


@planned
def summed(plan: Plan, lefts: Sequence[Buffer], rights: Sequence[Buffer]) -> Buffer:
    tile, rows, width = _tile(plan), lefts[0].shape[0], rights[0].shape[1]
    blocks = [_blocks(out := plan.empty((rows, width), lefts[0].dtype), tile.rows, tile.cols // 2)]
    for left, right in zip(lefts, rights, strict=True):
        blocks += _blocks(left, tile.rows, tile.depth), _blocks(right, tile.depth, tile.cols)
    *starts, terms = accumulate(-(-each.shape[0] // tile.depth) * tile.depth for each in rights)
    scalars = [-(-rows // tile.rows), -(-width // tile.cols), starts[0], starts[-1]]
    _launch(plan, triton_kernels.summed_gemm, blocks, scalars, TERMS=terms)
    return out


def _tile(plan: Plan) -> GemmTile:
    tile = describe(plan.device).gemm_tile
    assert tile is not None
    return tile


def _blocks(matrix: Buffer, *shape: int) -> Blocks:
    """Of a contiguous buffer's rows."""
    return Blocks(replace(matrix, shape=matrix.extent, strides=(matrix.shape[-1], 1)), shape)


def _launch(plan: Plan, kernel: Any, blocks: list[Blocks], scalars: list[int], **constants: Any) -> None:
    tile, cores = _tile(plan), describe(plan.device).cores
    launch(
        plan,
        kernel,
        grid=cores,
        tile=plan_gemm(tile),
        stages=tile.stages,
        blocks=blocks,
        pointers=[None] * (kernel.arg_names.index("row_tiles") - len(blocks)),  # Absent descriptors.
        scalars=scalars,
        DEPTH=tile.depth,
        BAND=BAND,
        PROGRAMS=cores,
        flush_subnormals=True,
        **constants,
    )
