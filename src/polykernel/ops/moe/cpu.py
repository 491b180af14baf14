"""On the CPU: one call of the BLAS for each expert that has rows, and torch's operators around it."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from .._context import prefer_huge_pages
from .._gemm import mm_into
from ..mx import mx_dequantize
from . import reference
from .layout import Order, Weights

FEW_SLOTS = 64  # Up to here, the number of torch's calls sets the time.
FEW_ROWS = 4  # Up to here, a GEMM in fp32 takes less time than the cast of its matrix.
CACHED = 2**17  # So many fp32 terms stay in the cache between their gates and their sum.

choose = reference.gates_and_experts


def sort_slots(experts: Tensor, count: int) -> tuple[Tensor, ...]:
    if experts.numel() > FEW_SLOTS:
        return reference.sort_slots(experts, count)
    keys = [key if 0 <= key < count else count for row in experts.tolist() for key in row]
    slots, counts = range(len(keys)), [0] * (count + 1)
    for key in keys:
        counts[key] += 1
    gather = sorted(slots, key=keys.__getitem__)
    fields = counts[:-1], [0, *accumulate(counts[:-1])], gather, sorted(slots, key=gather.__getitem__)
    return tuple(experts.new_tensor(field, dtype=torch.int32) for field in fields)


def logits_gradient(grad: Tensor, logits: Tensor, experts: Tensor, over_all: bool) -> Tensor:
    wide, routed = logits.float(), experts >= 0
    gates, grad = reference.gates_of(wide, experts, over_all), grad.float().where(routed, 0.0)
    mean = (gates * grad).sum(1, keepdim=True)
    if over_all:
        rest = (wide.softmax(1) * -mean).where(routed.any(1, keepdim=True), 0.0).contiguous()
    else:
        rest, grad = wide.new_zeros(wide.shape), (grad - mean).where(routed, 0.0)
    return rest.scatter_add_(1, experts.clamp(min=0), gates * grad).to(logits.dtype)


def multiply(x: Tensor, source: int, weights: Weights, order: Order, *, transposed: bool = False) -> Tensor:
    """The sorted rows times their experts' weights. Those of padding slots are zero."""
    rows, (weight, scales, bias) = reference.spread(x, order, source), weights
    width = weight.shape[2] * (1 if scales is None else 2) if transposed else weight.shape[1]
    out, end = prefer_huge_pages(x.new_empty(rows.shape[0], width)), 0
    if scales is None and not transposed:
        weight = weight.mT
    for expert, (start, end) in enumerate(pairwise(order.offsets.tolist())):
        if start == end:
            continue
        matrix = weight[expert]
        if scales is not None:
            matrix = mx_dequantize(matrix, scales[expert], format="mxfp4", dtype=x.dtype)
            matrix = matrix if transposed else matrix.T
        results = _gemm(rows[start:end], matrix, out[start:end])
        if bias is not None:
            results += bias[expert]
    if end < out.shape[0]:
        out[end:] = 0
    return out


def outer_sums(left: Tensor, right: Tensor, order: Order, dtype: torch.dtype) -> Tensor:
    """`left.T @ right` over each expert's sorted rows."""
    shape = len(order.offsets) - 1, left.shape[1], right.shape[1]
    out = prefer_huge_pages(left.new_empty(shape, dtype=dtype))
    for expert, (start, end) in enumerate(pairwise(order.offsets.tolist())):
        if dtype == left.dtype:
            _gemm(left[start:end].T, right[start:end], out[expert])
        else:
            out[expert] = _gemm(left[start:end].T, right[start:end], left.new_empty(shape[1:]))
    return out


def combine(rows: Tensor, gates: Tensor | None, order: Order, slots: int) -> Tensor:
    """`reference.combine`, for rows that are zero in padding slots."""
    places = order.scatter.view(-1, slots)
    if gates is not None:
        gates = gates.reshape(places.shape).float()
        if (routed := order.offsets.tolist()[-1]) < places.numel():
            gates = gates.where(places < routed, 0.0)
    out, step = rows.new_empty(places.shape[0], rows.shape[1]), max(1, CACHED // (slots * rows.shape[1]))
    for start in range(0, places.shape[0], step):
        part = slice(start, start + step)
        terms = torch.embedding(rows, places[part]).float()
        out[part] = (terms if gates is None else terms.mul_(gates[part, :, None])).sum(1)
    return out


def weigh(
    rows: Tensor,
    d_rows: Tensor | None,
    extra: Tensor | None,
    gates: Tensor,
    order: Order,
    weighs_rows: bool,
    weighs_gradient: bool,
) -> list[Tensor | None]:
    """The gates' gradient, `<rows, d_rows> + extra`, and if it `weighs_rows` those times their gates.

    If it `weighs_gradient`, `d_rows` is then multiplied by the gates in place.
    """
    routed, d_gates = order.scatter < order.offsets[-1], None
    factors = gates.flatten().float().where(routed, 0.0)[order.gather, None]
    if d_rows is not None:
        sums = (rows.float() * d_rows).sum(1)
        sums = sums if extra is None else sums + extra.flatten()
        d_gates = sums[order.scatter].where(routed, 0.0).view(gates.shape).to(gates.dtype)
        if weighs_gradient:
            d_rows *= factors
    return [d_gates, (rows * factors).to(rows.dtype)] if weighs_rows else [d_gates]


def _gemm(rows: Tensor, matrix: Tensor, out: Tensor) -> Tensor:
    """With `out=` everywhere, as autocast leaves such GEMMs alone."""
    if matrix.dtype == rows.dtype == torch.float32:  # oneDNN would generate code for each expert's rows.
        return torch.mm(rows, matrix, out=out)
    if matrix.dtype == torch.float32 and rows.shape[0] <= FEW_ROWS:
        return out.copy_(torch.mm(rows.float(), matrix, out=matrix.new_empty(out.shape)))
    return mm_into(out, rows, matrix.to(rows.dtype))
