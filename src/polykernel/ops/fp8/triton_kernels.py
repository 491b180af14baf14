"""Strides of codes arrive in units of MULTIPLE. Scales are handled as bits, which order as they do."""

import triton
import triton.language as tl

from ...runtime.triton_launch import kernel
from ...runtime.triton_math import branchless_divide, exp, round_to
from ...runtime.triton_tiles import load_tile, own_tiles, row_mask, tile_pointers
from ..activation.triton_kernels import activate
from ..mx.triton_codes import encode, scale_byte, size_of
from . import reference

LARGEST, MULTIPLE = tl.constexpr(0x43E00000), tl.constexpr(reference.MULTIPLE)  # The bits of 448.


@triton.jit
def _scale(size: tl.tensor) -> tl.tensor:
    return tl.maximum(scale_byte(size, LARGEST, True), 1) << 23


@triton.jit
def _codes(x: tl.tensor, scale: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    if NATIVE:
        inverse = ((254 << 23) - scale).to(tl.float32, bitcast=True)
        codes = (x * inverse).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        codes = encode(x, scale >> 23, 8, 3, 7, LARGEST, False).to(tl.uint8)
    return codes


@triton.jit
def _mask(
    row: tl.tensor,
    rows: tl.tensor,
    col: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    return row_mask(row, rows, ROWS) & (col + tl.arange(0, COLS)[None, :] < WIDTH)


@kernel
def cast_rows(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    NATIVE: tl.constexpr,
    COLS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """The second pass finds the row in the cache."""
    first, end, step = own_tiles(rows, LOOPS)
    for index in range(first, end, step):
        row, sizes = tl.cast(index, tl.int64), tl.zeros((1, COLS), tl.int32)
        for col in range(0, WIDTH, COLS):
            inside = col + tl.arange(0, COLS)[None, :] < WIDTH
            sizes = tl.maximum(sizes, size_of(load_tile(x, STRIDE, row, col, inside)))
        scale = _scale(tl.max(sizes, 1))
        tl.store(scales + row + tl.arange(0, 1), scale)
        for col in range(0, WIDTH, COLS):
            inside = col + tl.arange(0, COLS)[None, :] < WIDTH
            found = _codes(load_tile(x, STRIDE, row, col, inside), scale[:, None], NATIVE)
            tl.store(tile_pointers(codes, WIDTH, row, col, inside), found, inside)


@kernel
def cast_gated_rows(
    gate: tl.tensor,
    up: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    UP_STRIDE: tl.constexpr,
    FUNCTION: tl.constexpr,
    NATIVE: tl.constexpr,
    COLS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """A program holds a whole row, and rounds it as `activation_forward` does."""
    first, end, step = own_tiles(rows, LOOPS)
    for index in range(first, end, step):
        row, inside = tl.cast(index, tl.int64), tl.arange(0, COLS)[None, :] < WIDTH
        x, factor = load_tile(gate, GATE_STRIDE, row, 0, inside), load_tile(up, UP_STRIDE, row, 0, inside)
        if FUNCTION == "silu":  # A division's branches would take the registers of a second program.
            value = branchless_divide(x, 1.0 + exp(-x))
        else:
            value, _ = activate(x, 0.0, FUNCTION, True)
        value = round_to(round_to(value, gate) * factor, gate)
        scale = _scale(tl.max(size_of(value), 1))
        tl.store(scales + row + tl.arange(0, 1), scale)
        tl.store(tile_pointers(codes, WIDTH, row, 0, inside), _codes(value, scale[:, None], NATIVE), inside)


@kernel
def clear_scales(
    scales0: tl.tensor,
    scales1: tl.tensor,
    scales2: tl.tensor,
    count0: tl.int32,
    count1: tl.int32,
    count2: tl.int32,
    tiles: tl.int32,
    COLS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    first, end, step = own_tiles(tiles, LOOPS)
    for tile in range(first, end, step):
        places, zeros = tile * COLS + tl.arange(0, COLS), tl.zeros((COLS,), tl.int32)
        tl.store(scales0 + places, zeros, places < count0)
        if scales1 is not None:
            tl.store(scales1 + places, zeros, places < count1)
        if scales2 is not None:
            tl.store(scales2 + places, zeros, places < count2)


@kernel
def raise_scales(
    x: tl.tensor,
    row_scales: tl.tensor,
    col_scales: tl.tensor,
    rows: tl.int32,
    tiles: tl.int32,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """The scales start at zero. A tile has SPAN rows, of which it takes ROWS at a time."""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    first, end, step = own_tiles(tiles, LOOPS)
    for tile in range(first, end, step):
        col, of_cols = tile % ACROSS * COLS, tl.zeros((ROWS, COLS), tl.int32)
        for done in range(0, SPAN, ROWS):
            row = tl.cast(tile // ACROSS, tl.int64) * SPAN + done
            sizes = size_of(load_tile(x, STRIDE, row, col, _mask(row, rows, col, WIDTH, ROWS, COLS)))
            of_cols = tl.maximum(of_cols, sizes)
            if row_scales is not None:
                own = row + tl.arange(0, ROWS)
                tl.atomic_max(row_scales + own, _scale(tl.max(sizes, 1)), own < rows, "relaxed")
        if col_scales is not None:
            cols = col + tl.arange(0, COLS)
            tl.atomic_max(col_scales + cols, _scale(tl.max(of_cols, 0)), cols < WIDTH, "relaxed")


@kernel
def cast_tiles(
    x: tl.tensor,
    row_scales: tl.tensor,
    col_scales: tl.tensor,
    by_rows: tl.tensor,
    by_cols: tl.tensor,
    rows: tl.int32,
    tiles: tl.int32,
    by_rows_stride: tl.int32,
    by_cols_stride: tl.int32,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    NATIVE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """It starts from the last tile, which `raise_scales` has left in the cache."""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    first, end, step = own_tiles(tiles, LOOPS)
    for index in range(first, end, step):
        tile = tiles - 1 - index
        row, col = tl.cast(tile // ACROSS, tl.int64) * ROWS, tile % ACROSS * COLS
        mask = _mask(row, rows, col, WIDTH, ROWS, COLS)
        value = load_tile(x, STRIDE, row, col, mask)
        own_rows, own_cols = row + tl.arange(0, ROWS), col + tl.arange(0, COLS)
        if by_rows is not None:
            codes = _codes(value, tl.load(row_scales + own_rows, own_rows < rows, 0)[:, None], NATIVE)
            stride = tl.cast(by_rows_stride, tl.int64) * MULTIPLE
            tl.store(tile_pointers(by_rows, stride, row, col, mask), codes, mask)
        if by_cols is not None:
            codes = _codes(value, tl.load(col_scales + own_cols, own_cols < WIDTH, 0)[None, :], NATIVE)
            places = by_cols + own_cols.to(tl.int64)[None, :] * by_cols_stride * MULTIPLE + own_rows[:, None]
            padded = (own_rows[:, None] < tl.cdiv(rows, MULTIPLE) * MULTIPLE) & (own_cols[None, :] < WIDTH)
            tl.store(places, codes, padded)
