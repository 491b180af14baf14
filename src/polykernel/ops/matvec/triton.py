"""One row is multiplied in registers. More go through `dot`, with the weights as its taller side."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...hardware import describe, plan_gemm, plan_grid, plan_matvec, plan_rows
from ...hardware.planner import SMALLEST_SIDE
from ...hardware.tiling import ceil_power_of_two
from ...runtime.plan import VECTOR_BYTES, Buffer, Plan
from ...runtime.triton_launch import launch
from . import triton_kernels
from .reference import MOST_WEIGHTS, NO_NORM, Arguments, Norm

_NORM_COPIES, _NORM_ELEMENTS = 6, 8


class Experts(NamedTuple):
    """Each row of the result has its own matrix, of `total` that lie `height` rows apart."""

    chosen: Buffer | None = None
    total: int = 0
    height: int = 0


_NO_EXPERTS = Experts()


def run(plan: Plan, call: Arguments, results: Sequence[Buffer]) -> None:
    rows = call.x.shape[0]
    # Each program would normalise all rows, which takes longer than its weights.
    if call.norm.weight and rows > 1:
        call = call._replace(x=_normalized(plan, call.x, call.norm, call.overlaps), norm=NO_NORM)
    narrow = [down and plan.empty((rows, down.shape[0]), torch.float32) for down in call.downs]
    if downs := [*filter(None, call.downs)]:
        first = Arguments(call.x, downs, torch.float32, torch.float32, norm=call.norm, overlaps=call.overlaps)
        multiply(plan, first, [*filter(None, narrow)])
    multiply(plan, call._replace(downs=narrow), results)


def multiply(plan: Plan, call: Arguments, results: Sequence[Buffer], experts: Experts = _NO_EXPERTS) -> None:
    """Its `downs` have been multiplied by `x`. A `block` with no `table` means MXFP4."""
    chip, rows, width = describe(plan.device), results[0].shape[0], call.x.shape[1]
    gemm = plan_matvec(
        chip,
        rows=1 if experts.chosen else rows,
        width=width,
        height=sum(each.shape[1] for each in results) * (rows if experts.chosen else 1),
        element_bytes=max(call.dtype.itemsize, call.weights[0].dtype.itemsize),
        matrices=2 if call.gate else 1,
        is_packed=bool(call.block),
    )
    like = plan.empty((1,), call.dtype) if call.dtype != call.result_dtype else results[0]
    weights = [each.as_words() for each in call.weights] if call.block else call.weights
    step = MOST_WEIGHTS if call.gate or chip.selects_pointers else 1
    for first in range(0, len(call.weights), step):
        own = slice(first, first + step)
        heights = _padded([each.shape[1] for each in results[own]], 0)
        ranks = _padded([each.shape[1] if each else 0 for each in call.downs[own]], 0)
        tiles = sum(-(-height // gemm.cols) for height in heights) * (rows if gemm.rows == 1 else 1)
        # A weight without an adapter has one of rank zero.
        adapters = [
            [x or next(filter(None, each[own]), None) for x in each[own]] for each in (call.downs, call.ups)
        ]
        scales = zip(*map(call.scales_of, range(len(call.weights))[own]), strict=True)
        groups = results[own], weights[own], call.biases[own], *adapters, *scales
        launch(
            plan,
            triton_kernels.matvec,
            grid=plan_grid(chip, tiles),
            tile=plan_gemm(gemm),
            pointers=[
                *(call.x, call.norm.weight, call.residual, like, call.table, experts.chosen),
                *(each for group in groups for each in _padded(group, None)),
            ],
            scalars=[rows, tiles, *call.norm[1:3], *_padded(call.scalings[own], 0.0)],
            stages=gemm.stages,
            overlaps=call.overlaps,
            reads_rows=not call.block,
            WIDTH=width,
            **dict(zip(("FIRST", "SECOND", "THIRD"), heights, strict=True)),
            **dict(zip(("FIRST_RANK", "SECOND_RANK", "THIRD_RANK"), ranks, strict=True)),
            RANKS=max(ceil_power_of_two(max(1, *ranks)), SMALLEST_SIDE),
            **_norm_constants(call.norm),
            FUNCTION=call.gate,
            BLOCK=call.block,
            NESTED=len(call.scales) > len(call.weights),
            SHUFFLES=chip.decode.shuffles,
            EXPERTS=experts.total,
            EXPERT_ROWS=experts.height,
            SLOTS=rows // call.x.shape[0],
            ALONE=rows == 1,
            DEPTH=gemm.depth,
            SPLITS=gemm.splits,
            STAGES=gemm.stages,
            RUN=8 if call.block else min(VECTOR_BYTES // call.weights[0].dtype.itemsize, gemm.depth),
        )


def _padded(items: Sequence[Any], filler: object) -> list[Any]:
    return [*items, *[filler] * (MOST_WEIGHTS - len(items))]


def _normalized(plan: Plan, x: Buffer, norm: Any, overlaps: bool) -> Buffer:
    chip, (rows, width), result = describe(plan.device), x.shape, plan.empty(x.shape, x.dtype)
    sizes = {"width": width, "row_stride": width, "element_bytes": x.dtype.itemsize}
    tile = plan_rows(chip, **sizes, live_copies=_NORM_COPIES, thread_elements=_NORM_ELEMENTS, max_rows=1)
    launch(
        plan,
        triton_kernels.normalize_rows,
        grid=plan_grid(chip, rows),
        tile=replace(tile, rows=1),
        pointers=[x, norm.weight, result],
        scalars=[rows, norm.eps, norm.offset],
        overlaps=overlaps,
        WIDTH=width,
        **_norm_constants(norm),
    )
    return result


def _norm_constants(norm: Norm) -> dict[str, Any]:
    return {"OFFSET": bool(norm.offset), "ROUNDS_FIRST": norm.casting == "llama"}
