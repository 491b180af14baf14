"""On GPUs, with the functions that `cpu` describes. The host never learns the counts."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._compat.tensors import grouped_mm
from ...hardware import Tile, describe, plan_grid, plan_rows
from ...hardware.tiling import ceil_power_of_two
from ...runtime.plan import VECTOR_BYTES, Buffer, Plan
from ...runtime.triton_launch import launch
from .._plans import planned
from . import triton_gemm
from . import triton_routing_kernels as routing_kernels
from . import triton_row_kernels as row_kernels
from .layout import SORTED, Order, Weights

SORTED_AT_ONCE = 4096
MOST_BLAS_GROUPS = 1023
MOST_ROWS_CAST_ON_LOAD = 8  # For each expert. With more, several tiles would read the wider weights.
MOST_COLS = 1024
SLOTS_AT_ONCE = 4
_plan_rows = partial(plan_rows, element_bytes=4, live_copies=8, thread_elements=8)
_plan_row = partial(plan_rows, max_rows=1, row_stride=0, thread_elements=8)


@planned
def choose(
    plan: Plan, logits: Buffer, chosen: Buffer | None, padding: Buffer | None, k: int, over_all: bool
) -> tuple[Buffer, ...]:
    shape = logits.shape[0], k
    outputs = [plan.empty(shape, logits.dtype), plan.empty(shape, torch.int64)]
    given = [chosen and plan.contiguous(chosen), padding and plan.contiguous(padding)]
    _launch_tokens(plan, routing_kernels.choose_experts, logits, [*given, *outputs], k, over_all)
    return tuple(outputs)


@planned
def logits_gradient(plan: Plan, grad: Buffer, logits: Buffer, experts: Buffer, over_all: bool) -> Buffer:
    out = plan.empty(logits.shape, logits.dtype)
    pointers: list[Buffer | None] = [plan.contiguous(experts), plan.contiguous(grad), out]
    _launch_tokens(plan, routing_kernels.gates_backward, logits, pointers, experts.shape[1], over_all)
    return out


@planned
def sort_slots(plan: Plan, experts: Buffer, count: int) -> tuple[Buffer, ...]:
    chip, slots = describe(plan.device), experts.numel
    outputs = [plan.empty([size], torch.int32) for size in (count, count + 1, slots, slots)]
    tile = _plan_rows(chip, width=SORTED_AT_ONCE, max_rows=1, row_stride=0)
    launch(
        plan,
        routing_kernels.sort_slots,
        grid=plan_grid(chip, count + 1),
        tile=tile,
        pointers=[plan.contiguous(experts), *outputs],
        scalars=[slots],
        reads_rows=False,
        EXPERTS=count,
    )
    return tuple(outputs)


def multiply(x: Tensor, source: int, weights: Weights, order: Order, *, transposed: bool = False) -> Tensor:
    """If `x` is sorted, padding's rows may be left unwritten. `combine` and `weigh` do not read them."""
    weight, scales, bias = weights
    if scales is None and order.gather.shape[0] > MOST_ROWS_CAST_ON_LOAD * weight.shape[0]:
        weight = weight.to(x.dtype)
    # Our kernel gathers and adds the bias as it goes, which is worth more than torch's lead.
    if grouped_mm and source == SORTED and scales is None and bias is None and _suits_blas(order, x, weight):
        return grouped_mm(x, weight if transposed else weight.mT, offs=order.offsets[1:])
    return triton_gemm.multiply(x, source, (weight, scales, bias), order, transposed)


def outer_sums(left: Tensor, right: Tensor, order: Order, dtype: torch.dtype) -> Tensor:
    if grouped_mm and _suits_blas(order, left, right):
        return grouped_mm(left.T, right, offs=order.offsets[1:]).to(dtype)
    return triton_gemm.outer_sums(left, right, order.offsets).to(dtype)


@planned
def combine(plan: Plan, rows: Buffer, gates: Buffer | None, order: Sequence[Buffer], slots: int) -> Buffer:
    offsets, _, scatter = order
    tokens, width = rows.shape[0] // slots, rows.shape[1]
    at_once = min(ceil_power_of_two(slots), SLOTS_AT_ONCE)
    out, tile = plan.empty((tokens, width), rows.dtype), _tile(plan, rows, live_copies=2 * at_once)
    launch(
        plan,
        row_kernels.combine,
        grid=plan_grid(describe(plan.device), tile.count(tokens, width)),
        tile=tile,
        pointers=[plan.contiguous(rows), gates and plan.contiguous(gates), _routed(offsets), scatter, out],
        scalars=[tile.count(tokens, width)],
        WIDTH=width,
        K=slots,
        SLOTS=at_once,
    )
    return out


@planned
def weigh(
    plan: Plan,
    rows: Buffer,
    d_rows: Buffer | None,
    extra: Buffer | None,
    gates: Buffer,
    order: Sequence[Buffer],
    weighs_rows: bool,
    weighs_gradient: bool,
) -> list[Buffer]:
    offsets, gather, _ = order
    weighed = plan.empty(rows.shape, rows.dtype) if weighs_rows else None
    d_gates, tile = plan.empty(gates.shape, gates.dtype), _tile(plan, rows, live_copies=4)
    inputs = [plan.contiguous(rows), d_rows, extra, plan.contiguous(gates), _routed(offsets), gather]
    launch(
        plan,
        row_kernels.weigh,
        grid=plan_grid(describe(plan.device), rows.shape[0]),
        tile=tile,
        pointers=[*inputs, weighed, d_gates],
        scalars=[rows.shape[0]],
        WEIGHS_GRADIENT=weighs_gradient,
        WIDTH=rows.shape[1],
    )
    return [d_gates, weighed] if weighed else [d_gates]


def _launch_tokens(
    plan: Plan, kernel: Any, logits: Buffer, pointers: list[Buffer | None], k: int, over_all: bool
) -> None:
    chip, (tokens, count) = describe(plan.device), logits.shape
    tile = _plan_rows(chip, width=count, row_stride=count)
    launch(
        plan,
        kernel,
        grid=plan_grid(chip, -(-tokens // tile.rows)),
        tile=tile,
        pointers=[plan.contiguous(logits), *pointers],
        scalars=[tokens],
        reads_rows=False,
        EXPERTS=count,
        K=k,
        OVER_ALL=over_all,
        SLOTS=ceil_power_of_two(k),
    )


def _routed(offsets: Buffer) -> Buffer:
    """The number of sorted rows that are not padding."""
    return offsets.shifted(offsets.shape[0] - 1)


def _tile(plan: Plan, rows: Buffer, live_copies: int) -> Tile:
    chip, width = describe(plan.device), min(ceil_power_of_two(rows.shape[1]), MOST_COLS)
    return _plan_row(chip, width=width, element_bytes=rows.dtype.itemsize, live_copies=live_copies)


def _suits_blas(order: Order, rows: Tensor, other: Tensor) -> bool:
    """Whether torch's grouped GEMM is the faster one, and takes these operands."""
    tiles, experts = describe(rows.device).grouped, order.offsets.shape[0] - 1
    if tiles.blas_rows is None or order.gather.shape[0] < tiles.blas_rows * experts:
        return False
    if not rows.dtype == other.dtype == torch.bfloat16:
        return False
    if experts > MOST_BLAS_GROUPS or not rows.is_contiguous():
        return False
    is_dense = other.is_contiguous() or (other.dim() == 3 and other.mT.is_contiguous())
    sizes = (size * rows.element_size() for size in (rows.shape[1], *other.shape[1:]))
    return is_dense and not any(size % VECTOR_BYTES for size in (*sizes, rows.data_ptr(), other.data_ptr()))
