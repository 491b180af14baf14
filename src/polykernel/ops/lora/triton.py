"""Plans for the adapters' kernels."""

from collections.abc import Sequence
from typing import Any

import torch

from ...hardware import describe, plan_gemm, plan_grid, plan_stream
from ...hardware.chips import GemmTile
from ...hardware.planner import plan_adapter
from ...runtime.plan import Buffer, Plan, vector_width
from ...runtime.triton_launch import launch
from .._plans import planned
from . import triton_gate_kernels, triton_kernels
from .fused import MOST_ADAPTERS, Sizes

Optional = Sequence[Buffer | None]

MOST_STACKED = 128  # Up to this rank in all, adapters without dropout read their input together.
PROGRAMS_PER_CORE, FEWEST_STEPS = 4, 4
CORES_PER_SPLIT, FEWEST_ROWS = 16, 256
SUM_ROWS, SUM_COLS = 8, 256


@planned
def cast(plan: Plan, sizes: Sizes, dtype: torch.dtype, variables: Sequence[Buffer]) -> Buffer:
    chip, count, copies = describe(plan.device), len(sizes.heights), plan.empty((sum(sizes.counts),), dtype)
    tile = plan_stream(chip, width=None, row_stride=1, element_bytes=2, live_copies=2, thread_elements=8)
    tiles, variables = sum(tile.count(1, size) for size in sizes.counts), [*map(plan.contiguous, variables)]
    launch(
        plan,
        triton_kernels.cast_adapters,
        grid=plan_grid(chip, tiles),
        tile=tile,
        pointers=[*_three(variables[:count]), *_three(variables[count:]), copies],
        scalars=[*_three(sizes.scales, 0.0), tiles],
        reads_rows=False,
        **_numbered("DOWN", sizes.counts[:count]),
        **_numbered("UP", sizes.counts[count:]),
    )
    return copies


@planned
def narrow(plan: Plan, sizes: Sizes, copies: Buffer, x: Buffer, masks: Optional) -> Buffer:
    _check([x], [sizes.width])
    return _shrink(plan, sizes, copies, *_on_input(plan, sizes, x, masks), is_up=False)


@planned
def write(
    plan: Plan, sizes: Sizes, copies: Buffer, narrow: Buffer, outputs: Sequence[Buffer], biases: Optional
) -> None:
    _check(outputs, sizes.heights)
    biases = [bias and plan.contiguous(bias) for bias in biases]
    _expand(plan, outputs, biases, None, narrow, _ups(sizes, copies), sizes.rank, is_up=True)


@planned
def narrow_gradient(plan: Plan, sizes: Sizes, copies: Buffer, grads: Sequence[Buffer]) -> Buffer:
    return _shrink(plan, sizes, _ups(sizes, copies), [*map(plan.contiguous, grads)], (), is_up=True)


@planned
def write_input_gradient(
    plan: Plan, sizes: Sizes, copies: Buffer, d_narrow: Buffer, d_x: Buffer, masks: Optional
) -> None:
    masks = _on_input(plan, sizes, d_x, masks)[1]
    rank = d_narrow.shape[1] // len(masks)
    for place, mask in enumerate(masks):
        block, down = d_narrow.shifted(place * rank), copies.shifted(place * rank * sizes.width)
        _expand(plan, [d_x], (), mask, block, down, rank, is_up=False, adds=place > 0)


@planned
def gradients(
    plan: Plan,
    sizes: Sizes,
    grads: Sequence[Buffer],
    x: Buffer,
    masks: Optional,
    narrow: Buffer,
    d_narrow: Buffer,
) -> list[Buffer]:
    parts = _parts(plan, x.shape[0], sum(sizes.counts))
    _outer(plan, *_on_input(plan, sizes, x, masks), d_narrow, parts, None)
    _outer(plan, [*map(plan.contiguous, grads)], (), narrow, _ups(sizes, parts), sizes.scales)
    return _summed(plan, parts, _shapes(sizes), sizes.dtype)


@planned
def gate(
    plan: Plan,
    function: str,
    first: Sizes,
    last: Sizes,
    first_copies: Buffer,
    last_copies: Buffer,
    gate: Buffer,
    up: Buffer,
    narrow: Buffer,
    mask: Buffer | None,
) -> tuple[Buffer, Buffer]:
    _check([gate, up, up], [*first.heights, last.width])
    (rows, width), gemm = gate.shape, plan_adapter(describe(plan.device), last.rank, "gate")
    inputs = [each and plan.contiguous(each) for each in (gate, up, mask, narrow)]
    parts, out = _narrow_parts(plan, gemm, rows, width, last.rank, 1), plan.empty(gate.shape, gate.dtype)
    _launch(
        plan,
        triton_gate_kernels.adapted_gate,
        gemm,
        tiles=parts.shape[0] * -(-rows // gemm.rows),
        pointers=[*inputs, _ups(first, first_copies), last_copies, out, parts],
        scalars=[rows, parts.shape[0]],
        flush_subnormals=True,
        FUNCTION=function,
        WIDTH=width,
        RANK=last.rank,
        STAGES=gemm.stages,
    )
    return out, _summed(plan, parts, [(rows, last.rank)], gate.dtype, grain=last.rank)[0]


@planned
def gate_backward(
    plan: Plan,
    function: str,
    first: Sizes,
    last: Sizes,
    first_copies: Buffer,
    last_copies: Buffer,
    d_output: Buffer,
    x: Buffer,
    grad: Buffer,
    gate: Buffer,
    up: Buffer,
    narrow: Buffer,
    last_narrow: Buffer,
    d_last: Buffer,
    masks: Optional,
) -> list[Buffer]:
    """`grad` is the activation's, without the last adapter's share, and becomes the gate's."""
    gemm = plan_adapter(describe(plan.device), last.rank, "gate_backward", has_mask=bool(masks[-1]))
    rows, width = gate.shape
    parts, d_up = _parts(plan, rows, sum(first.counts + last.counts)), plan.empty(up.shape, up.dtype)
    inputs = [*map(plan.contiguous, (gate, up)), masks[-1] and plan.contiguous(masks[-1])]
    ups, narrow = _ups(first, first_copies), plan.contiguous(narrow)
    _outer(
        plan,
        [plan.contiguous(d_output)],
        (),
        last_narrow,
        _ups(last, parts.shifted(sum(first.counts))),
        last.scales,
    )
    _launch(
        plan,
        triton_gate_kernels.adapted_gate_backward,
        gemm,
        tiles=parts.shape[0] * -(-width // gemm.cols),
        pointers=[grad, *inputs, narrow, d_last, ups, last_copies, d_up, _ups(first, parts)],
        scalars=[*first.scales, rows, parts.shape[0]],
        flush_subnormals=True,
        FUNCTION=function,
        PART=parts.shape[1],
        WIDTH=width,
        RANK=last.rank,
        STAGES=gemm.stages,
    )
    d_narrow = _shrink(plan, first, ups, [grad, d_up], (), is_up=True)
    _outer(plan, *_on_input(plan, first, x, masks[:-1]), d_narrow, parts, None)
    return [d_up, d_narrow, *_summed(plan, parts, _shapes(first) + _shapes(last), first.dtype)]


def _check(matrices: Sequence[Buffer], wanted: Sequence[int]) -> None:
    if (widths := [each.shape[1] for each in matrices]) != [*wanted]:
        raise RuntimeError(f"widths of {widths} do not fit adapters that are made for {[*wanted]}")


def _on_input(plan: Plan, sizes: Sizes, x: Buffer, masks: Optional) -> tuple[list[Buffer], Optional]:
    """The input and the mask of each adapter, or once for a stack of them all."""
    if not any(masks) and sizes.rank * len(masks) <= MOST_STACKED:
        masks = [None]
    return [plan.contiguous(x)] * len(masks), [mask and plan.contiguous(mask) for mask in masks]


def _shrink(
    plan: Plan, sizes: Sizes, factors: Buffer, inputs: Sequence[Buffer], masks: Optional, *, is_up: bool
) -> Buffer:
    (rows, width), total = inputs[0].shape, sizes.rank * len(sizes.heights)
    gemm = plan_adapter(describe(plan.device), rank := total // len(inputs), "shrink")
    parts = _narrow_parts(plan, gemm, rows, width, total, sum(each.shape[1] for each in inputs) // width)
    _launch(
        plan,
        triton_kernels.shrink,
        gemm,
        tiles=len(inputs) * parts.shape[0] * -(-rows // gemm.rows),
        pointers=[*_three(inputs), *_three(masks), factors, parts],
        scalars=[rows, parts.shape[0]],
        **_numbered("WIDTH", [each.shape[1] for each in inputs]),
        NARROW=total,
        RANK=rank,
        IS_UP=is_up,
    )
    return _summed(plan, parts, [(rows, total)], factors.dtype, grain=total)[0]


def _expand(
    plan: Plan,
    outputs: Sequence[Buffer],
    biases: Optional,
    mask: Buffer | None,
    narrow: Buffer,
    factors: Buffer,
    rank: int,
    *,
    is_up: bool,
    adds: bool = False,
) -> None:
    gemm, widths = plan_adapter(describe(plan.device), rank, "expand"), [each.shape[1] for each in outputs]
    strips, (rows, total) = sum(-(-width // gemm.cols) for width in widths), narrow.shape
    _launch(
        plan,
        triton_kernels.expand,
        gemm,
        tiles=strips * -(-rows // gemm.rows),
        pointers=[*_three(outputs), *_three(biases), mask, narrow, factors],
        scalars=[rows, strips],
        reads_rows=False,
        **_numbered("WIDTH", widths),
        NARROW=total,
        RANK=rank,
        IS_UP=is_up,
        ADDS=adds,
    )


def _outer(
    plan: Plan,
    inputs: Sequence[Buffer],
    masks: Optional,
    narrow: Buffer,
    parts: Buffer,
    scales: Sequence[float] | None,
) -> None:
    """The gradients of the `up`s, which have `scales`, or of the `down`s."""
    (rows, total), widths = narrow.shape, [each.shape[1] for each in inputs]
    gemm = plan_adapter(describe(plan.device), rank := total // len(inputs), "outer")
    strips = sum(-(-width // gemm.cols) for width in widths)
    _launch(
        plan,
        triton_kernels.outer_products,
        gemm,
        tiles=strips * parts.shape[0],
        pointers=[*_three(inputs), *_three(masks), plan.contiguous(narrow), parts],
        scalars=[*_three(scales or (), 1.0), rows, parts.shape[0], strips],
        PART=parts.shape[1],
        **_numbered("WIDTH", widths),
        NARROW=total,
        RANK=rank,
        IS_UP=scales is not None,
    )


def _launch(plan: Plan, kernel: Any, gemm: GemmTile, *, tiles: int, scalars: list[Any], **rest: Any) -> None:
    grid = plan_grid(describe(plan.device), tiles)
    launch(
        plan,
        kernel,
        grid=grid,
        tile=plan_gemm(gemm),
        stages=gemm.stages,
        scalars=[*scalars, tiles],
        RANKS=gemm.depth,
        **rest,
    )


def _narrow_parts(plan: Plan, gemm: GemmTile, rows: int, width: int, total: int, inputs: int) -> Buffer:
    """For sums over the width, in enough splits to fill the chip."""
    wanted = describe(plan.device).cores * PROGRAMS_PER_CORE // (inputs * -(-rows // gemm.rows))
    return plan.empty((max(1, min(wanted, width // (FEWEST_STEPS * gemm.cols))), rows * total), torch.float32)


def _parts(plan: Plan, rows: int, size: int) -> Buffer:
    """For sums over the rows."""
    most = max(2, describe(plan.device).cores // CORES_PER_SPLIT)
    return plan.empty((min(most, -(-rows // FEWEST_ROWS)), size), torch.float32)


def _summed(
    plan: Plan, parts: Buffer, shapes: Sequence[tuple[int, int]], dtype: torch.dtype, grain: int = 0
) -> list[Buffer]:
    """Where a size follows the number of tokens, only its `grain` may choose the kernel."""
    chip, outputs = describe(plan.device), [plan.empty(shape, dtype) for shape in shapes]
    vector = vector_width([parts], [grain, *(each.numel for each in outputs)])
    tile = plan_gemm(GemmTile(SUM_ROWS, SUM_COLS, 1, 1, 2))
    tiles, absent = sum(tile.count(1, each.numel) for each in outputs), 2 * MOST_ADAPTERS - len(outputs)
    launch(
        plan,
        triton_kernels.sum_parts,
        grid=plan_grid(chip, tiles),
        tile=tile,
        pointers=[parts, *outputs, *[None] * absent],
        scalars=[*(each.numel // vector for each in outputs), *[0] * absent, parts.shape[0], tiles],
        VECTOR=vector,
    )
    return outputs


def _shapes(sizes: Sizes) -> list[tuple[int, int]]:
    return [(sizes.rank, sizes.width)] * len(sizes.heights) + [(each, sizes.rank) for each in sizes.heights]


def _ups(sizes: Sizes, flat: Buffer) -> Buffer:
    return flat.shifted(sizes.rank * sizes.width * len(sizes.heights))


def _three(values: Sequence[Any], absent: object = None) -> list[Any]:
    return [*values, *[absent] * (MOST_ADAPTERS - len(values))]


def _numbered(name: str, sizes: Sequence[int]) -> dict[str, Any]:
    return {f"{name}{place}": size for place, size in enumerate(_three(sizes, 0))}
