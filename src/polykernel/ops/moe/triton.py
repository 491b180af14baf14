"""The way of accelerators, with the functions that `cpu` describes. The host never learns the counts."""

import torch
from torch import Tensor

from ...hardware import describe
from ...runtime.plan import VECTOR_BYTES
from .._routine import run_plan
from . import triton_products, triton_routing, triton_rows
from .layout import SORTED, Order, Weights

MOST_BLAS_GROUPS = 1023
MOST_ROWS_CAST_ON_LOAD = 8  # For each expert. With more, several tiles would read the wider weights.


def choose(logits: Tensor, *args: object) -> tuple[Tensor, Tensor]:
    results: tuple[Tensor, Tensor] = run_plan(triton_routing.choose, logits, *args)
    return results


def logits_gradient(grad: Tensor, logits: Tensor, experts: Tensor, over_all: bool) -> Tensor:
    result: Tensor = run_plan(triton_routing.logits_gradient, grad, logits, experts, over_all)
    return result


def sort_slots(experts: Tensor, count: int) -> tuple[Tensor, ...]:
    results: tuple[Tensor, ...] = run_plan(triton_routing.sort_slots, experts, count)
    return results


def multiply(x: Tensor, source: int, weights: Weights, order: Order, *, transposed: bool = False) -> Tensor:
    """If `x` is sorted, padding's rows may be left unwritten. `combine` and `weigh` do not read them."""
    (weight, scales, bias), (offsets, gather, _) = weights, order
    if scales is None and gather.shape[0] > MOST_ROWS_CAST_ON_LOAD * weight.shape[0]:
        weight = weight.to(x.dtype)
    # Our kernel gathers and adds the bias as it goes, which is worth more than torch's lead.
    if source == SORTED and scales is None and bias is None and _suits_blas(order, x, weight):
        return torch._grouped_mm(x, weight if transposed else weight.mT, offs=offsets[1:])
    args = x, weight, scales, bias, offsets, gather, source, transposed
    result: Tensor = run_plan(triton_products.multiply, *args)
    return result


def outer_sums(left: Tensor, right: Tensor, order: Order, dtype: torch.dtype) -> Tensor:
    if _suits_blas(order, left, right):
        return torch._grouped_mm(left.T, right, offs=order.offsets[1:]).to(dtype)
    result: Tensor = run_plan(triton_products.outer_sums, left, right, order.offsets)
    return result.to(dtype)


def combine(rows: Tensor, gates: Tensor | None, order: Order, slots: int) -> Tensor:
    result: Tensor = run_plan(triton_rows.combine, rows, gates, order.offsets, order.scatter, slots)
    return result


def weigh(
    rows: Tensor,
    d_rows: Tensor | None,
    extra: Tensor | None,
    gates: Tensor,
    order: Order,
    weighs_rows: bool,
    weighs_gradient: bool,
) -> tuple[Tensor | None, Tensor]:
    args = rows, d_rows, extra, gates, order.offsets, order.gather, weighs_rows, weighs_gradient
    results = run_plan(triton_rows.weigh, *args)
    return results if weighs_rows else (None, results)  # type: ignore[no-any-return]


def _suits_blas(order: Order, rows: Tensor, other: Tensor) -> bool:
    """Whether torch's grouped product is the faster one, and takes these operands."""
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
