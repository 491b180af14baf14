"""The CPU's way: one call of the BLAS for each expert that has rows, and torch's operators around it."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from ..mx import mx_dequantize
from . import reference
from .layout import Order, Weights
from .reference import sort_slots as sort_slots


def choose(
    logits: Tensor, chosen: Tensor | None, padding: Tensor | None, k: int, over_all: bool
) -> tuple[Tensor, Tensor]:
    experts = reference.choose(logits, k, chosen, padding)
    return reference.gates_of(logits, experts, over_all).contiguous(), experts


def logits_gradient(grad: Tensor, logits: Tensor, experts: Tensor, over_all: bool) -> Tensor:
    wide, routed = logits.float(), experts >= 0
    gates, grad = reference.gates_of(wide, experts, over_all), grad.float().where(routed, 0.0)
    mean = (gates * grad).sum(1, keepdim=True)
    if over_all:
        rest = (wide.softmax(1) * -mean).where(routed.any(1, keepdim=True), 0.0).contiguous()
    else:
        rest, grad = wide.new_zeros(wide.shape), (grad - mean).where(routed, 0.0)
    return rest.scatter_add_(1, experts.clamp(min=0), gates * grad).to(logits.dtype)


def multiply(
    x: Tensor, source: int, weights: Weights, order: Order, *, transposed: bool = False, **_: bool
) -> Tensor:
    """The sorted rows' products with their experts' weights. Those of padding slots are zero."""
    rows, (weight, scales, bias) = reference.spread(x, order, source), weights
    width = weight.shape[2] * (1 if scales is None else 2) if transposed else weight.shape[1]
    out, end = x.new_empty(len(rows), width), 0
    for expert, part in _groups(order):
        matrix, end = weight[expert], part.stop
        if scales is not None:
            matrix = mx_dequantize(matrix, scales[expert], format="mxfp4", dtype=x.dtype)
        results = torch.mm(rows[part], matrix if transposed else matrix.T, out=out[part])
        if bias is not None:
            results += bias[expert]
    out[end:] = 0
    return out


def outer_sums(left: Tensor, right: Tensor, order: Order) -> Tensor:
    """`left.T @ right` over each expert's sorted rows."""
    out = left.new_empty(len(order.offsets) - 1, left.shape[1], right.shape[1])
    for expert, (start, end) in enumerate(pairwise(order.offsets.tolist())):
        torch.mm(left[start:end].T, right[start:end], out=out[expert])
    return out


def combine(rows: Tensor, gates: Tensor | None, order: Order, slots: int) -> Tensor:
    """`reference.combine`, for rows that are zero in padding slots."""
    places = order.scatter.view(-1, slots)
    total = rows.new_zeros(len(places), rows.shape[1], dtype=torch.float32)
    if gates is not None:
        gates = gates.reshape(places.shape).float().where(places < order.offsets[-1], 0.0)
    for slot in range(slots):
        terms = rows.index_select(0, places[:, slot])
        if gates is None:
            total += terms
        else:
            total.addcmul_(terms, gates[:, slot, None])
    return total.to(rows.dtype)


def weigh(
    rows: Tensor,
    d_rows: Tensor | None,
    extra: Tensor | None,
    gates: Tensor,
    order: Order,
    weighs_rows: bool,
    weighs_gradient: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """The sorted `rows` times their gates, and the gates' gradient: `<rows, d_rows> + extra`.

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
    return (rows * factors).to(rows.dtype) if weighs_rows else None, d_gates


def _groups(order: Order) -> Iterator[tuple[int, slice]]:
    for expert, (start, end) in enumerate(pairwise(order.offsets.tolist())):
        if start < end:
            yield expert, slice(start, end)
