"""Kernels that move and weigh sorted rows. Tensors are contiguous, and rows from `routed` are padding."""

import triton.language as tl

from ...runtime.triton_launch import kernel


@kernel
def combine(
    rows: tl.tensor,
    gates: tl.tensor,
    routed: tl.tensor,
    scatter: tl.tensor,
    out: tl.tensor,
    tiles: tl.int32,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    COL_TILES: tl.constexpr = (WIDTH + COLS - 1) // COLS
    end = tl.load(routed)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        token, cols = tl.cast(tile // COL_TILES, tl.int64), tile % COL_TILES * COLS + tl.arange(0, COLS)
        total = tl.zeros((COLS,), tl.float32)
        for first in range(0, K, SLOTS):
            slot = first + tl.arange(0, SLOTS)[:, None]
            row = tl.load(scatter + token * K + slot, slot < K, 0)
            live = (slot < K) & (row < end)
            terms = tl.load(
                rows + row.to(tl.int64) * WIDTH + cols[None, :], live & (cols[None, :] < WIDTH), 0.0
            )
            terms = terms.to(tl.float32)
            if gates is not None:
                terms *= tl.load(gates + token * K + slot, live, 0.0).to(tl.float32)
            total += tl.sum(terms, 0)
        tl.store(out + token * WIDTH + cols, total.to(out.dtype.element_ty), cols < WIDTH)


@kernel
def weigh(
    rows: tl.tensor,
    d_rows: tl.tensor,
    extra: tl.tensor,
    gates: tl.tensor,
    routed: tl.tensor,
    gather: tl.tensor,
    weighed: tl.tensor,
    d_gates: tl.tensor,
    slots: tl.int32,
    WEIGHS_GRADIENT: tl.constexpr,
    WIDTH: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    end = tl.load(routed)
    for row in range(tl.program_id(0), slots, tl.num_programs(0)):
        slot, live, start = tl.load(gather + row), row < end, tl.cast(row, tl.int64) * WIDTH
        gate = tl.where(live, tl.load(gates + slot).to(tl.float32), 0.0)
        total, readable = tl.zeros((COLS,), tl.float32), tl.where(live, WIDTH, 0)
        for col in range(0, WIDTH, COLS):
            cols = col + tl.arange(0, COLS)
            places, inside = start + cols, cols < WIDTH
            x = tl.load(rows + places, cols < readable, 0.0).to(tl.float32)
            if d_rows is not None:
                d_x = tl.load(d_rows + places, cols < readable, 0.0).to(tl.float32)
                total = tl.fma(x, d_x, total)
                if WEIGHS_GRADIENT:
                    tl.store(d_rows + places, (d_x * gate).to(d_rows.dtype.element_ty), inside)
            if weighed is not None:
                tl.store(weighed + places, (x * gate).to(weighed.dtype.element_ty), inside)
        d_gate = tl.sum(total, 0)
        if extra is not None:
            d_gate += tl.where(live, tl.load(extra + row).to(tl.float32), 0.0)
        tl.store(d_gates + slot, d_gate.to(d_gates.dtype.element_ty))
