"""The kernels of routing. All their tensors are contiguous."""

import triton
import triton.language as tl

from ...runtime.triton_launch import kernel
from ...runtime.triton_math import exp

LOWEST, HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)
MINUS_INFINITY = tl.constexpr(-float("inf"))


@triton.jit
def _load_logits(  # type: ignore[no-untyped-def]
    rows: tl.tensor, live: tl.tensor, col: tl.tensor, EXPERTS: tl.constexpr, COLS: tl.constexpr
):
    """A block of the rows that `rows` points to, and its columns."""
    cols = col + tl.arange(0, COLS)[None, :]
    return tl.load(rows + cols, live & (cols < EXPERTS), MINUS_INFINITY).to(tl.float32), cols


@triton.jit
def _largest(
    rows: tl.tensor,
    live: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    COLS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tl.tensor:
    """Each row's K best columns. Integer keys order the logits as torch does, with NaN above all."""
    picked = tl.full((rows.shape[0], SLOTS), -1, tl.int32)
    last_key, last = tl.full(rows.shape, HIGHEST, tl.int32), tl.full(rows.shape, -1, tl.int32)
    for slot in range(K):
        best_key, best = tl.full(rows.shape, LOWEST, tl.int32), last
        for col in range(0, EXPERTS, COLS):
            values, cols = _load_logits(rows, live, col, EXPERTS, COLS)
            bits = values.to(tl.int32, bitcast=True)
            keys = tl.where(values != values, HIGHEST, tl.where(bits < 0, -(bits & HIGHEST), bits))
            remains = (keys < last_key) | ((keys == last_key) & (cols > last))
            keys = tl.where(remains & (cols < EXPERTS), keys, LOWEST)
            top = tl.max(keys, 1)[:, None]
            best = tl.where(top > best_key, tl.min(tl.where(keys == top, cols, EXPERTS), 1)[:, None], best)
            best_key = tl.maximum(best_key, top)
        last_key, last = best_key, best
        picked = tl.where(tl.arange(0, SLOTS)[None, :] == slot, best, picked)
    return picked


@triton.jit
def _softmax(  # type: ignore[no-untyped-def]
    rows: tl.tensor,
    live: tl.tensor,
    picked: tl.tensor,
    EXPERTS: tl.constexpr,
    OVER_ALL: tl.constexpr,
    COLS: tl.constexpr,
):
    """The gates of the `picked` columns, and each row's largest logit and sum of exponentials."""
    chosen = tl.load(rows + picked, picked >= 0, MINUS_INFINITY).to(tl.float32)
    peak = tl.max(chosen, 1)[:, None]
    if OVER_ALL:
        total = tl.zeros(peak.shape, tl.float32)
        for col in range(0, EXPERTS, COLS):
            values, _ = _load_logits(rows, live, col, EXPERTS, COLS)
            peak = tl.maximum(peak, tl.max(values, 1)[:, None])
        for col in range(0, EXPERTS, COLS):
            values, _ = _load_logits(rows, live, col, EXPERTS, COLS)
            total += tl.sum(exp(values - peak), 1)[:, None]
    else:
        total = tl.sum(exp(chosen - peak), 1)[:, None]
    return tl.where(picked >= 0, tl.div_rn(exp(chosen - peak), total), 0.0), peak, total


@kernel
def choose_experts(
    logits: tl.tensor,
    chosen: tl.tensor,
    padding: tl.tensor,
    gates: tl.tensor,
    experts: tl.tensor,
    tokens: tl.int32,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    OVER_ALL: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0)):
        token, slot = (
            tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None],
            tl.arange(0, SLOTS)[None, :],
        )
        rows, places, live = logits + token * EXPERTS, token * K + slot, token < tokens
        inside = live & (slot < K)
        if padding is not None:
            live = live & (tl.load(padding + token, live, 0) == 0)
        if chosen is None:
            picked = _largest(rows, live, EXPERTS, K, COLS, SLOTS)
        else:
            given = tl.load(chosen + places, inside, 0).to(tl.int64)
            picked = tl.where((given >= 0) & (given < EXPERTS), given, -1).to(tl.int32)
        picked = tl.where(live & inside, picked, -1)
        shares, _, _ = _softmax(rows, live, picked, EXPERTS, OVER_ALL, COLS)
        tl.store(experts + places, picked.to(tl.int64), inside)
        tl.store(gates + places, shares.to(gates.dtype.element_ty), inside)


@kernel
def gates_backward(
    logits: tl.tensor,
    experts: tl.tensor,
    d_gates: tl.tensor,
    d_logits: tl.tensor,
    tokens: tl.int32,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    OVER_ALL: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0)):
        token, slot = (
            tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None],
            tl.arange(0, SLOTS)[None, :],
        )
        rows, places, inside = logits + token * EXPERTS, token * K + slot, token < tokens
        picked = tl.load(experts + places, inside & (slot < K), -1).to(tl.int32)
        live = tl.max(picked, 1)[:, None] >= 0
        shares, peak, total = _softmax(rows, live, picked, EXPERTS, OVER_ALL, COLS)
        upstream = tl.load(d_gates + places, picked >= 0, 0.0).to(tl.float32)
        mean = tl.sum(shares * upstream, 1)[:, None]
        terms = shares * (upstream if OVER_ALL else upstream - mean)
        for col in range(0, EXPERTS, COLS):
            values, cols = _load_logits(rows, live, col, EXPERTS, COLS)
            result = tl.zeros((ROWS, COLS), tl.float32)
            if OVER_ALL:
                result = tl.where(live, tl.div_rn(exp(values - peak), total) * -mean, 0.0)
            for choice in range(K):  # A caller may have chosen one expert twice.
                expert = tl.sum(tl.where(slot == choice, picked, 0), 1)[:, None]
                term = tl.sum(tl.where(slot == choice, terms, 0.0), 1)[:, None]
                result += tl.where(cols == expert, term, 0.0)
            out = d_logits + token * EXPERTS + cols
            tl.store(out, result.to(d_logits.dtype.element_ty), inside & (cols < EXPERTS))


@triton.jit
def _sort_keys(experts: tl.tensor, slot: tl.tensor, slots: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """Padding has EXPERTS, and a slot that does not exist has more."""
    expert = tl.load(experts + slot, slot < slots, 0).to(tl.int64)
    key = tl.where((expert >= 0) & (expert < EXPERTS), expert, EXPERTS).to(tl.int32)
    return tl.where(slot < slots, key, EXPERTS + 1)


@kernel
def sort_slots(
    experts: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    gather: tl.tensor,
    scatter: tl.tensor,
    slots: tl.int32,
    EXPERTS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Each expert's program reads all the slots, from the cache, and so needs no other's result."""
    for expert in range(tl.program_id(0), EXPERTS + 1, tl.num_programs(0)):
        earlier = tl.zeros((COLS,), tl.int32)
        for start in range(0, slots, COLS):
            earlier += (_sort_keys(experts, start + tl.arange(0, COLS), slots, EXPERTS) < expert).to(tl.int32)
        first = tl.sum(earlier, 0)
        end = first
        for start in range(0, slots, COLS):
            slot = start + tl.arange(0, COLS)
            own = _sort_keys(experts, slot, slots, EXPERTS) == expert
            row = end - 1 + tl.cumsum(own.to(tl.int32), 0)
            tl.store(gather + row, slot, own)
            tl.store(scatter + slot, row, own)
            end += tl.sum(own.to(tl.int32), 0)
        tl.store(offsets + expert, first)
        if expert < EXPERTS:
            tl.store(counts + expert, end - first)
