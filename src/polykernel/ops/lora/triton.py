"""Plans for the adapters' kernels."""

from collections.abc import Sequence

import torch

from ...hardware import describe, plan_grid, plan_stream
from ...hardware.planner import plan_adapter
from ...runtime.plan import Buffer, Plan
from ...runtime.triton_launch import launch
from .._plans import planned
from . import triton_gate_kernels, triton_kernels
from .fused import Sizes
from .triton_launches import (
    Buffers,
    expand,
    gradient_parts,
    launch_tiles,
    narrow_parts,
    numbered,
    outer,
    shrink,
    summed,
    three,
)

MOST_STACKED = 128  # Up to this rank in all, adapters without dropout read their input together.
GATE_SHARE = 3  # Its arithmetic hides behind more programs.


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
        pointers=[*three(variables[:count]), *three(variables[count:]), copies],
        scalars=[*three(sizes.scales, 0.0), tiles],
        reads_rows=False,
        **numbered("DOWN", sizes.counts[:count]),
        **numbered("UP", sizes.counts[count:]),
    )
    return copies


@planned
def narrow(plan: Plan, sizes: Sizes, copies: Buffer, x: Buffer, masks: Buffers) -> Buffer:
    _check([x], [sizes.width])
    return shrink(plan, sizes, copies, *_on_input(plan, sizes, x, masks), is_up=False)


@planned
def write(
    plan: Plan,
    sizes: Sizes,
    copies: Buffer,
    narrow: Buffer,
    outputs: Sequence[Buffer],
    biases: Buffers,
    adds: bool,
) -> None:
    _check(outputs, sizes.heights)
    biases = [bias and plan.contiguous(bias) for bias in biases]
    expand(plan, outputs, biases, None, narrow, _ups(sizes, copies), sizes.rank, is_up=True, adds=adds)


@planned
def narrow_gradient(plan: Plan, sizes: Sizes, copies: Buffer, grads: Sequence[Buffer]) -> Buffer:
    return shrink(plan, sizes, _ups(sizes, copies), [*map(plan.contiguous, grads)], (), is_up=True)


@planned
def write_input_gradient(
    plan: Plan, sizes: Sizes, copies: Buffer, d_narrow: Buffer, d_x: Buffer, masks: Buffers, adds: bool
) -> None:
    masks = _on_input(plan, sizes, d_x, masks)[1]
    rank = d_narrow.shape[1] // len(masks)
    for place, mask in enumerate(masks):
        block, down = d_narrow.shifted(place * rank), copies.shifted(place * rank * sizes.width)
        expand(plan, [d_x], (), mask, block, down, rank, is_up=False, adds=adds or place > 0)


@planned
def gradients(
    plan: Plan,
    sizes: Sizes,
    grads: Sequence[Buffer],
    x: Buffer,
    masks: Buffers,
    narrow: Buffer,
    d_narrow: Buffer,
) -> list[Buffer]:
    parts = gradient_parts(plan, x.shape[0], sum(sizes.counts))
    outer(plan, *_on_input(plan, sizes, x, masks), d_narrow, parts, None)
    outer(plan, [*map(plan.contiguous, grads)], (), narrow, _ups(sizes, parts), sizes.scales)
    return summed(plan, parts, _shapes(sizes), sizes.dtype)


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
    _check([gate, up, up, mask or up], [*first.heights, last.width, last.width])
    (rows, width), gemm = gate.shape, plan_adapter(describe(plan.device), last.rank, "gate")
    inputs = [each and plan.contiguous(each) for each in (gate, up, mask, narrow)]
    parts, out = (
        narrow_parts(plan, gemm, rows, width, last.rank, GATE_SHARE),
        plan.empty(gate.shape, gate.dtype),
    )
    launch_tiles(
        plan,
        triton_gate_kernels.adapted_gate,
        gemm,
        tiles=parts.shape[0] * -(-rows // gemm.rows),
        pointers=[*inputs, _ups(first, first_copies), last_copies, out, parts],
        scalars=[rows, parts.shape[0]],
        flush_subnormals=function == "gelu",
        FUNCTION=function,
        WIDTH=width,
        RANK=last.rank,
        STAGES=gemm.stages,
    )
    return out, summed(plan, parts, [(rows, last.rank)], gate.dtype, grain=last.rank)[0]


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
    masks: Buffers,
) -> list[Buffer]:
    """`grad` is the activation's, without the last adapter's share, and becomes the gate's."""
    gemm = plan_adapter(describe(plan.device), last.rank, "gate_backward", has_mask=bool(masks[-1]))
    rows, width = gate.shape
    parts, d_up = gradient_parts(plan, rows, sum(first.counts + last.counts)), plan.empty(up.shape, up.dtype)
    inputs = [*map(plan.contiguous, (gate, up)), masks[-1] and plan.contiguous(masks[-1])]
    ups, narrow = _ups(first, first_copies), plan.contiguous(narrow)
    of_last = parts.shifted(sum(first.counts))
    outer(plan, [plan.contiguous(d_output)], (), last_narrow, _ups(last, of_last), last.scales)
    launch_tiles(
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
    d_narrow = shrink(plan, first, ups, [grad, d_up], (), is_up=True)
    outer(plan, *_on_input(plan, first, x, masks[:-1]), d_narrow, parts, None)
    return [d_up, d_narrow, *summed(plan, parts, _shapes(first) + _shapes(last), first.dtype)]


def _check(matrices: Sequence[Buffer], wanted: Sequence[int]) -> None:
    if (widths := [each.shape[1] for each in matrices]) != [*wanted]:
        raise RuntimeError(f"widths of {widths} do not fit adapters that are made for {[*wanted]}")


def _on_input(plan: Plan, sizes: Sizes, x: Buffer, masks: Buffers) -> tuple[list[Buffer], Buffers]:
    """The input and the mask of each adapter, or once for a stack of them all."""
    _check([*filter(None, masks)], [x.shape[1] for mask in masks if mask])
    if not any(masks) and sizes.rank * len(masks) <= MOST_STACKED:
        masks = [None]
    return [plan.contiguous(x)] * len(masks), [mask and plan.contiguous(mask) for mask in masks]


def _shapes(sizes: Sizes) -> list[tuple[int, int]]:
    return [(sizes.rank, sizes.width)] * len(sizes.heights) + [(each, sizes.rank) for each in sizes.heights]


def _ups(sizes: Sizes, flat: Buffer) -> Buffer:
    return flat.shifted(sizes.rank * sizes.width * len(sizes.heights))
