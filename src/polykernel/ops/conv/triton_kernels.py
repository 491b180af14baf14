"""A program walks through CHUNK tokens of one document, and keeps the latest three of its COLS channels.

A number in a name is an age: `x2` is from two tokens ago, and `w2` is its tap.
"""

import triton
import triton.language as tl

from ...runtime.triton_documents import chunk_in
from ...runtime.triton_launch import kernel
from ...runtime.triton_tiles import own_tiles
from ..activation.triton_kernels import activate


@triton.jit
def _chunk(  # type: ignore[no-untyped-def]
    slot: tl.tensor, cu_seqlens: tl.tensor, documents: tl.tensor, length: tl.tensor, CHUNK: tl.constexpr
):
    """Its first token, and how many within reach its document has before that and from there on."""
    start, begin, end = chunk_in(slot, cu_seqlens, documents, length, CHUNK)
    before, after = tl.minimum(start - begin, 3), tl.minimum(end - start, CHUNK + 3)
    return start, tl.cast(before, tl.int32), tl.cast(after, tl.int32)


@triton.jit
def _load(
    x: tl.tensor,
    token: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    inside: tl.tensor,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    exists = tl.where((token >= -before) & (token < after), inside, False)
    return tl.load(x + tl.cast(token, tl.int64) * STRIDE, exists, 0.0).to(tl.float32)


@triton.jit
def _load_four(  # type: ignore[no-untyped-def]
    x: tl.tensor,
    token: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    inside: tl.tensor,
    STRIDE: tl.constexpr,
):
    """Together, since the compiler moves no load past a store."""
    return (
        _load(x, token, before, after, inside, STRIDE),
        _load(x, token + 1, before, after, inside, STRIDE),
        _load(x, token + 2, before, after, inside, STRIDE),
        _load(x, token + 3, before, after, inside, STRIDE),
    )


@triton.jit
def _vector(x: tl.tensor, cols: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    if x is None:
        value = tl.zeros(cols.shape, tl.float32)
    else:
        value = tl.load(x + cols, cols < WIDTH, 0.0).to(tl.float32)
    return value


@triton.jit
def _weighed(
    total: tl.tensor,
    x0: tl.tensor,
    x1: tl.tensor,
    x2: tl.tensor,
    x3: tl.tensor,
    w0: tl.tensor,
    w1: tl.tensor,
    w2: tl.tensor,
    w3: tl.tensor,
    TAPS: tl.constexpr,
) -> tl.tensor:
    if TAPS > 3:
        total = tl.fma(x3, w3, total)
    if TAPS > 2:
        total = tl.fma(x2, w2, total)
    if TAPS > 1:
        total = tl.fma(x1, w1, total)
    return tl.fma(x0, w0, total)


@kernel
def convolve(
    x: tl.tensor,
    filters: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    cu_seqlens: tl.tensor,
    tiles: tl.int32,
    length: tl.int64,
    documents: tl.int32,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    CHUNK: tl.constexpr,
    COLS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    first, last, step = own_tiles(tiles, LOOPS)
    for tile in tl.range(first, last, step, num_stages=1):
        start, before, after = _chunk(tile // ACROSS, cu_seqlens, documents, length, CHUNK)
        cols = tile % ACROSS * COLS + tl.arange(0, COLS)
        own, inside = x + start * STRIDE + cols, cols < WIDTH
        w3, w2, w1, w0 = _load_four(filters + cols * TAPS, TAPS - 4, 0, TAPS, inside, 1)
        _x4, x3, x2, x1 = _load_four(own, -4, before, after, inside, STRIDE)
        shift = _vector(bias, cols, WIDTH)
        for done in tl.range(0, tl.minimum(after, CHUNK), 4, num_stages=1):
            x0, next1, next2, next3 = _load_four(own, done, before, after, inside, STRIDE)
            for row in tl.static_range(4):
                total = _weighed(shift, x0, x1, x2, x3, w0, w1, w2, w3, TAPS)
                if SILU:
                    total, _slope = activate(total, 0.0, "silu", x.dtype.element_ty == tl.float32)
                places = result + (start + done + row) * WIDTH + cols
                tl.store(
                    places, total.to(result.dtype.element_ty), tl.where(done + row < after, inside, False)
                )
                x3, x2, x1, x0, next1, next2 = x2, x1, x0, next1, next2, next3


@kernel
def convolve_backward(
    x: tl.tensor,
    filters: tl.tensor,
    bias: tl.tensor,
    grad: tl.tensor,
    d_x: tl.tensor,
    parts: tl.tensor,
    cu_seqlens: tl.tensor,
    tiles: tl.int32,
    length: tl.int64,
    documents: tl.int32,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    CHUNK: tl.constexpr,
    COLS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """`parts` gets each chunk's share of the taps' gradients, and in a last row the bias's.

    A token's gradient needs those of the next three sums, so the walk goes on into the next chunk.
    """
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    first, last, step = own_tiles(tiles, LOOPS)
    for tile in tl.range(first, last, step, num_stages=1):
        start, before, after = _chunk(tile // ACROSS, cu_seqlens, documents, length, CHUNK)
        cols, count = tile % ACROSS * COLS + tl.arange(0, COLS), tl.minimum(after, CHUNK)
        own, inside, zeros = x + start * STRIDE + cols, cols < WIDTH, tl.zeros((COLS,), tl.float32)
        w3, w2, w1, w0 = _load_four(filters + cols * TAPS, TAPS - 4, 0, TAPS, inside, 1)
        _x4, x3, x2, x1 = _load_four(own, -4, before, after, inside, STRIDE)
        shift = _vector(bias, cols, WIDTH)
        d1, d2, d3 = zeros, zeros, zeros
        d_w0, d_w1, d_w2, d_w3, d_bias = zeros, zeros, zeros, zeros, zeros
        for done in tl.range(0, count + 3, 4, num_stages=1):
            x0, next1, next2, next3 = _load_four(own, done, before, after, inside, STRIDE)
            d0, grad1, grad2, grad3 = _load_four(
                grad + start * WIDTH + cols, done, before, after, inside, WIDTH
            )
            for row in tl.static_range(4):
                token = done + row
                if SILU:
                    total = _weighed(shift, x0, x1, x2, x3, w0, w1, w2, w3, TAPS)
                    _value, slope = activate(total, 0.0, "silu", x.dtype.element_ty == tl.float32)
                    d0 = tl.where(token < after, d0 * slope, 0.0)
                if token < count:
                    d_w0, d_w1, d_w2 = tl.fma(d0, x0, d_w0), tl.fma(d0, x1, d_w1), tl.fma(d0, x2, d_w2)
                    d_w3, d_bias = tl.fma(d0, x3, d_w3), d_bias + d0
                found = _weighed(zeros, d3, d2, d1, d0, w0, w1, w2, w3, TAPS).to(d_x.dtype.element_ty)
                tl.store(
                    d_x + (start + token - 3) * WIDTH + cols,
                    found,
                    tl.where((token >= 3) & (token - 3 < count), inside, False),
                )
                x3, x2, x1, x0, next1, next2 = x2, x1, x0, next1, next2, next3
                d3, d2, d1, d0, grad1, grad2 = d2, d1, d0, grad1, grad2, grad3
        last_row = parts + (tl.cast(tile // ACROSS, tl.int64) * (TAPS + 1) + TAPS) * WIDTH + cols
        tl.store(last_row, d_bias, inside)
        tl.store(last_row - WIDTH, d_w0, inside)
        if TAPS > 1:
            tl.store(last_row - 2 * WIDTH, d_w1, inside)
        if TAPS > 2:
            tl.store(last_row - 3 * WIDTH, d_w2, inside)
        if TAPS > 3:
            tl.store(last_row - 4 * WIDTH, d_w3, inside)


@kernel
def convolve_step(
    x: tl.tensor,
    state: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    tiles: tl.int32,
    STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    KEPT: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """The state has KEPT tokens. A tile's rows are those, and then the new one."""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    first, last, step = own_tiles(tiles, LOOPS)
    for tile in range(first, last, step):
        row, cols = tl.cast(tile // ACROSS, tl.int64), tile % ACROSS * COLS + tl.arange(0, COLS)[None, :]
        tokens, exists = tl.arange(0, ROWS)[:, None], cols < WIDTH
        places = (
            state
            + row * ROW_STRIDE
            + (tokens.to(tl.int64) * TOKEN_STRIDE + cols.to(tl.int64) * CHANNEL_STRIDE)
        )
        inputs = tl.load(places, (tokens < KEPT) & exists, 0.0).to(x.dtype.element_ty).to(tl.float32)
        inputs = tl.where(tokens == KEPT, _vector(x + row * STRIDE, cols, WIDTH), inputs)
        taps = tokens - (KEPT + 1 - TAPS)
        is_tap = (taps >= 0) & (taps < TAPS)
        filters = tl.load(weight + cols * TAPS + taps, is_tap & exists, 0.0).to(tl.float32)
        total = tl.sum(tl.where(is_tap, inputs * filters, 0.0), 0)[None, :] + _vector(bias, cols, WIDTH)
        if SILU:
            total, _slope = activate(total, 0.0, "silu", True)
        tl.debug_barrier()  # Another thread has read the slot that this one writes.
        tl.store(
            places - TOKEN_STRIDE, inputs.to(state.dtype.element_ty), (tokens > 0) & (tokens <= KEPT) & exists
        )
        tl.store(result + row * WIDTH + cols, total.to(result.dtype.element_ty), exists)
