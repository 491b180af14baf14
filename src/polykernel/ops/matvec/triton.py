"""One row is multiplied in registers. More go through `dot`, with the weights as its taller side."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...hardware import describe, plan_gemm, plan_grid, plan_matvec, plan_rows
from ...runtime.plan import Buffer, Plan
from ...runtime.triton_launch import launch
from . import triton_kernels
from .reference import MOST_WEIGHTS

_NORM_COPIES, _NORM_ELEMENTS = 6, 8
Norm = tuple[float, float, str]


def run(
    plan: Plan,
    x: Buffer,
    norm_weight: Buffer | None,
    residual: Buffer | None,
    weights: Sequence[Buffer],
    biases: Sequence[Buffer],
    results: Sequence[Buffer],
    norm: Norm,
    gate: str,
    overlaps: bool,
) -> None:
    chip, (rows, width) = describe(plan.device), x.shape
    if (
        norm_weight and rows > 1
    ):  # Each program would normalise all rows, which takes longer than its weights.
        x, norm_weight = _normalized(plan, x, norm_weight, norm, overlaps), None
    itemsize = max(x.dtype.itemsize, weights[0].dtype.itemsize)
    gemm = plan_matvec(chip, rows=rows, width=width, element_bytes=itemsize, matrices=2 if gate else 1)
    step = MOST_WEIGHTS if gate or chip.selects_pointers else 1
    for first in range(0, len(weights), step):
        groups = [each[first : first + step] for each in (weights, biases, results)]
        heights = [*(each.shape[1] for each in groups[2]), 0, 0]
        tiles = sum(-(-height // gemm.cols) for height in heights)
        slots = [each for group in groups for each in (*group, None, None, None)[:MOST_WEIGHTS]]
        launch(
            plan,
            triton_kernels.matvec,
            grid=plan_grid(chip, tiles),
            tile=plan_gemm(gemm),
            pointers=[x, norm_weight, residual, *slots],
            scalars=[rows, tiles, *norm[:2]],
            stages=gemm.stages,
            overlaps=overlaps,
            WIDTH=width,
            FIRST=heights[0],
            SECOND=heights[1],
            THIRD=heights[2],
            **_norm_constants(norm if norm_weight else (0.0, 0.0, "llama")),
            FUNCTION=gate,
            DEPTH=gemm.depth,
            SPLITS=gemm.splits,
            STAGES=gemm.stages,
        )


def _normalized(plan: Plan, x: Buffer, weight: Buffer, norm: Norm, overlaps: bool) -> Buffer:
    chip, (rows, width), result = describe(plan.device), x.shape, plan.empty(x.shape, x.dtype)
    sizes = {"width": width, "row_stride": width, "element_bytes": x.dtype.itemsize}
    tile = plan_rows(chip, **sizes, live_copies=_NORM_COPIES, thread_elements=_NORM_ELEMENTS, max_rows=1)
    launch(
        plan,
        triton_kernels.normalize_rows,
        grid=plan_grid(chip, rows),
        tile=replace(tile, rows=1),
        pointers=[x, weight, result],
        scalars=[rows, *norm[:2]],
        overlaps=overlaps,
        WIDTH=width,
        **_norm_constants(norm),
    )
    return result


def _norm_constants(norm: Norm) -> dict[str, Any]:
    return {"OFFSET": bool(norm[1]), "ROUNDS_FIRST": norm[2] == "llama"}
