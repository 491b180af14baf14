"""A program has CHUNK tokens of one document and COLS channels, and takes ROWS tokens at a time."""

import triton
import triton.language as tl

from ...runtime.triton_documents import chunk_in
from ...runtime.triton_launch import kernel
from ...runtime.triton_tiles import own_tiles
from ..activation.triton_kernels import activate


@triton.jit
def _load(
    x: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The document has so many tokens `before` the one at `x`, and from there on."""
    exists = (rows >= -before) & (rows < after) & (cols < WIDTH)
    return tl.load(x + (rows.to(tl.int64) * STRIDE + cols), exists, 0.0).to(tl.float32)


@triton.jit
def _vector(x: tl.tensor, cols: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(x + cols * STRIDE, cols < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _sums(
    x: tl.tensor,
    filters: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((rows.shape[0], cols.shape[1]), tl.float32)
    if bias is not None:
        total += _vector(bias, cols, 1, WIDTH)
    for tap in tl.static_range(TAPS):
        shifted = rows + (TAPS - 1 - tap) * (2 * BACKWARD - 1)
        total = tl.fma(
            _load(x, shifted, cols, before, after, STRIDE, WIDTH),
            _vector(filters + tap, cols, TAPS, WIDTH),
            total,
        )
    return total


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
    BACKWARD: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """Run BACKWARD, it gives the input's gradient from the sums'."""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    first, last, step = own_tiles(tiles, LOOPS)
    for tile in tl.range(first, last, step, num_stages=1):
        start, begin, end = chunk_in(tile // ACROSS, cu_seqlens, documents, length, CHUNK)
        cols = tile % ACROSS * COLS + tl.arange(0, COLS)[None, :]
        before, after = (
            tl.cast(tl.minimum(start - begin, TAPS), tl.int32),
            tl.cast(tl.minimum(end - start, CHUNK + TAPS), tl.int32),
        )
        for done in tl.range(0, tl.minimum(after, CHUNK), ROWS, num_stages=1):
            rows = done + tl.arange(0, ROWS)[:, None]
            total = _sums(
                x + start * STRIDE, filters, bias, rows, cols, before, after, STRIDE, WIDTH, TAPS, BACKWARD
            )
            if SILU:
                total, _slope = activate(total, 0.0, "silu", x.dtype.element_ty == tl.float32)
            places = result + start * WIDTH + (rows * WIDTH + cols)
            tl.store(places, total.to(result.dtype.element_ty), (rows < after) & (cols < WIDTH))


@kernel
def filter_gradients(
    x: tl.tensor,
    filters: tl.tensor,
    bias: tl.tensor,
    grad: tl.tensor,
    d_sums: tl.tensor,
    parts: tl.tensor,
    cu_seqlens: tl.tensor,
    tiles: tl.int32,
    length: tl.int64,
    documents: tl.int32,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    TERMS: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """Each chunk's part of the filters' gradients, and in a last row the bias's. With SiLU, `d_sums` too."""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    first, last, step = own_tiles(tiles, LOOPS)
    for tile in tl.range(first, last, step, num_stages=1):
        start, begin, end = chunk_in(tile // ACROSS, cu_seqlens, documents, length, CHUNK)
        cols = tile % ACROSS * COLS + tl.arange(0, COLS)[None, :]
        before, after = (
            tl.cast(tl.minimum(start - begin, TAPS), tl.int32),
            tl.cast(tl.minimum(end - start, CHUNK + TAPS), tl.int32),
        )
        own, terms = x + start * STRIDE, tl.arange(0, TERMS)[:, None, None]
        part, of_bias = tl.zeros((TERMS, ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32)
        for done in tl.range(0, tl.minimum(after, CHUNK), ROWS, num_stages=1):
            rows = done + tl.arange(0, ROWS)[:, None]
            exists, d_sum = (
                (rows < after) & (cols < WIDTH),
                _load(grad + start * WIDTH, rows, cols, before, after, WIDTH, WIDTH),
            )
            if d_sums is not None:
                total = _sums(own, filters, bias, rows, cols, before, after, STRIDE, WIDTH, TAPS, 0)
                _value, slope = activate(total, 0.0, "silu", x.dtype.element_ty == tl.float32)
                d_sum = tl.where(exists, d_sum * slope, 0.0)
                tl.store(
                    d_sums + start * WIDTH + (rows * WIDTH + cols), d_sum.to(d_sums.dtype.element_ty), exists
                )
            of_bias += d_sum
            for tap in tl.static_range(TAPS):
                term = tl.where(
                    exists,
                    d_sum * _load(own, rows + (tap - (TAPS - 1)), cols, before, after, STRIDE, WIDTH),
                    0.0,
                )
                part = tl.where(terms == tap, part + term[None, :, :], part)
        own_parts, taps = (
            parts + tl.cast(tile // ACROSS, tl.int64) * ((TAPS + 1) * WIDTH),
            tl.arange(0, TERMS)[:, None],
        )
        tl.store(own_parts + taps * WIDTH + cols, tl.sum(part, 1), (taps < TAPS) & (cols < WIDTH))
        tl.store(own_parts + TAPS * WIDTH + cols, tl.sum(of_bias, 0)[None, :], cols < WIDTH)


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
        inputs = tl.where(tokens == KEPT, _vector(x + row * STRIDE, cols, 1, WIDTH), inputs)
        taps = tokens - (KEPT + 1 - TAPS)
        is_tap = (taps >= 0) & (taps < TAPS)
        filters = tl.load(weight + cols * TAPS + taps, is_tap & exists, 0.0).to(tl.float32)
        total = tl.sum(tl.where(is_tap, inputs * filters, 0.0), 0)[None, :]
        if bias is not None:
            total += _vector(bias, cols, 1, WIDTH)
        if SILU:
            total, _slope = activate(total, 0.0, "silu", True)
        tl.debug_barrier()  # Another thread has read the slot that this one writes.
        tl.store(
            places - TOKEN_STRIDE, inputs.to(state.dtype.element_ty), (tokens > 0) & (tokens <= KEPT) & exists
        )
        tl.store(result + row * WIDTH + cols, total.to(result.dtype.element_ty), exists)
