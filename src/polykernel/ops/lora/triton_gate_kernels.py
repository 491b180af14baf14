"""A gated activation with the adapters on both sides of it, in one pass over the MLP's inner width.

`gate`, `up` and `grad` come from the base layers' GEMMs alone. `ups` has the gate's `up` and then up's, and
`narrow` their two blocks of columns. `down` is that of the last layer's adapter.
"""

import triton.language as tl

from ...runtime.triton_launch import kernel
from ...runtime.triton_math import branchless_divide, dot, exp, round_to
from ...runtime.triton_tiles import own_tiles, store_tile
from ..activation.triton_kernels import activate
from .triton_tiles import (
    dropped,
    load_factor,
    load_narrow,
    load_wide,
    narrow_tile,
    own_share,
    store_factor,
    wide_mask,
)


@kernel
def adapted_gate(
    gate: tl.tensor,
    up: tl.tensor,
    mask: tl.tensor,
    narrow: tl.tensor,
    ups: tl.tensor,
    down: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    rows: tl.int64,
    splits: tl.int32,
    tiles: tl.int32,
    FUNCTION: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    RANKS: tl.constexpr,
    STAGES: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    first, end, step = own_tiles(tiles, LOOPS)
    for tile in range(first, end, step):
        split, row = tile % splits, tl.cast(tile // splits, tl.int64) * ROWS
        of_gate = load_narrow(narrow, row, rows, 2 * RANK, RANK, ROWS, RANKS)
        of_up = load_narrow(narrow + RANK, row, rows, 2 * RANK, RANK, ROWS, RANKS)
        total = tl.zeros((ROWS, RANKS), tl.float32)
        begin, stop = own_share(split, splits, WIDTH, COLS)
        for strip in tl.range(begin, stop, num_stages=STAGES):
            col = strip * COLS
            inside = wide_mask(row, rows, col, WIDTH, ROWS, COLS)
            x = load_wide(gate, row, col, inside, WIDTH).to(tl.float32)
            x = dot(of_gate, load_factor(ups, col, WIDTH, RANK, True, RANKS, COLS), x)
            factor = load_wide(up, row, col, inside, WIDTH).to(tl.float32)
            factor = dot(of_up, load_factor(ups + RANK * WIDTH, col, WIDTH, RANK, True, RANKS, COLS), factor)
            # As `activation_forward` rounds, so that zero adapters change no bit: DPO starts from that.
            x = round_to(x, out)
            if FUNCTION == "silu":  # This kernel is bound by its instructions.
                value = branchless_divide(x, 1.0 + exp(-x))
            else:
                value, _ = activate(x, 0.0, FUNCTION, True)
            product = (round_to(value, out) * round_to(factor, out)).to(out.dtype.element_ty)
            store_tile(out, WIDTH, row, col, inside, product)
            right = tl.trans(load_factor(down, col, WIDTH, RANK, False, RANKS, COLS))
            total = dot(dropped(product, mask, row, col, inside, WIDTH), right, total)
        part = parts + tl.cast(split, tl.int64) * rows * RANK
        pointers, is_inside = narrow_tile(part, row, rows, RANK, RANK, ROWS, RANKS)
        tl.store(pointers, total, is_inside)


@kernel
def adapted_gate_backward(
    grad: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    mask: tl.tensor,
    narrow: tl.tensor,
    d_last: tl.tensor,
    ups: tl.tensor,
    down: tl.tensor,
    d_up: tl.tensor,
    parts: tl.tensor,
    gate_scale: tl.float32,
    up_scale: tl.float32,
    rows: tl.int64,
    splits: tl.int32,
    tiles: tl.int32,
    FUNCTION: tl.constexpr,
    PART: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    RANKS: tl.constexpr,
    STAGES: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """The gate's gradient replaces `grad`. A part has those of `ups` and then of `down`.

    The sums take the narrow matrix on the left: Triton 3.4 to 3.7 miscompiles a transposed accumulator there.
    """
    STRIPS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    first, end, step = own_tiles(tiles, LOOPS)
    for tile in range(first, end, step):
        col, split = tile % STRIPS * COLS, tile // STRIPS
        gates_up = load_factor(ups, col, WIDTH, RANK, True, RANKS, COLS)
        ups_up = load_factor(ups + RANK * WIDTH, col, WIDTH, RANK, True, RANKS, COLS)
        last_down = load_factor(down, col, WIDTH, RANK, False, RANKS, COLS)
        d_gates_up = tl.zeros((RANKS, COLS), tl.float32)
        d_ups_up = tl.zeros((RANKS, COLS), tl.float32)
        d_last_down = tl.zeros((RANKS, COLS), tl.float32)
        begin, stop = own_share(split, splits, rows, ROWS)
        for block in tl.range(begin, stop, num_stages=STAGES):
            row = tl.cast(block, tl.int64) * ROWS
            inside = wide_mask(row, rows, col, WIDTH, ROWS, COLS)
            of_gate = load_narrow(narrow, row, rows, 2 * RANK, RANK, ROWS, RANKS)
            of_up = load_narrow(narrow + RANK, row, rows, 2 * RANK, RANK, ROWS, RANKS)
            of_last = load_narrow(d_last, row, rows, RANK, RANK, ROWS, RANKS)
            x = dot(of_gate, gates_up, load_wide(gate, row, col, inside, WIDTH).to(tl.float32))
            factor = dot(of_up, ups_up, load_wide(up, row, col, inside, WIDTH).to(tl.float32))
            value, slope = activate(x, 0.0, FUNCTION, False)
            product = dropped(value * factor, mask, row, col, inside, WIDTH).to(of_gate.dtype)
            d_last_down = dot(tl.trans(of_last), product, d_last_down)
            # In half precision, as autograd saves them, they leave registers for the next tile.
            value, slope = value.to(of_gate.dtype), (factor * slope).to(of_gate.dtype)
            upstream = dot(of_last, last_down, tl.zeros((ROWS, COLS), tl.float32))
            upstream = dropped(upstream, mask, row, col, inside, WIDTH)
            upstream += load_wide(grad, row, col, inside, WIDTH).to(tl.float32)
            d_x = (upstream * slope.to(tl.float32)).to(of_gate.dtype)
            d_factor = (upstream * value.to(tl.float32)).to(of_gate.dtype)
            store_tile(grad, WIDTH, row, col, inside, d_x)
            d_gates_up = dot(tl.trans(of_gate), d_x, d_gates_up)
            store_tile(d_up, WIDTH, row, col, inside, d_factor)
            d_ups_up = dot(tl.trans(of_up), d_factor, d_ups_up)
        part = parts + tl.cast(split, tl.int64) * PART
        store_factor(part, col, d_gates_up * gate_scale, WIDTH, RANK, True, RANKS, COLS)
        store_factor(part + RANK * WIDTH, col, d_ups_up * up_scale, WIDTH, RANK, True, RANKS, COLS)
        store_factor(part + 2 * RANK * WIDTH, col, d_last_down, WIDTH, RANK, False, RANKS, COLS)
