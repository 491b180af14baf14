"""The adapters' products, each one pass over up to three wide matrices. A WIDTH of 0 marks an absent one.

A sum over a long side is split among programs, whose parts `sum_parts` adds in a fixed order.
"""

import triton
import triton.language as tl

from ...runtime.triton_launch import kernel
from ...runtime.triton_math import dot
from ...runtime.triton_tiles import own_tiles, store_tile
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


@triton.jit
def _cast(
    source: tl.tensor,
    target: tl.tensor,
    scale: tl.tensor,
    tile: tl.tensor,
    COUNT: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    """It gives the tile's number among the later tensors' tiles."""
    if COUNT > 0:
        if (tile >= 0) & (tile < (COUNT + COLS - 1) // COLS):
            places = tile * COLS + tl.arange(0, COLS)
            values = tl.load(source + places, places < COUNT).to(tl.float32) * scale
            tl.store(target + places, values.to(target.dtype.element_ty), places < COUNT)
    return tile - (COUNT + COLS - 1) // COLS


@kernel
def cast_adapters(
    down0: tl.tensor,
    down1: tl.tensor,
    down2: tl.tensor,
    up0: tl.tensor,
    up1: tl.tensor,
    up2: tl.tensor,
    copies: tl.tensor,
    scale0: tl.float32,
    scale1: tl.float32,
    scale2: tl.float32,
    tiles: tl.int32,
    DOWN0: tl.constexpr,
    DOWN1: tl.constexpr,
    DOWN2: tl.constexpr,
    UP0: tl.constexpr,
    UP1: tl.constexpr,
    UP2: tl.constexpr,
    COLS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    first, end, step = own_tiles(tiles, LOOPS)
    for tile in range(first, end, step):
        ups = copies + (DOWN0 + DOWN1 + DOWN2)
        rest = _cast(down0, copies, 1.0, tl.cast(tile, tl.int32), DOWN0, COLS)
        rest = _cast(down1, copies + DOWN0, 1.0, rest, DOWN1, COLS)
        rest = _cast(down2, copies + (DOWN0 + DOWN1), 1.0, rest, DOWN2, COLS)
        rest = _cast(up0, ups, scale0, rest, UP0, COLS)
        rest = _cast(up1, ups + UP0, scale1, rest, UP1, COLS)
        _cast(up2, ups + (UP0 + UP1), scale2, rest, UP2, COLS)


@triton.jit
def _chosen(which: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    """A loop for each of the three would take shared memory for each."""
    if second is not None:
        first = tl.where(which == 1, second, first)
    if third is not None:
        first = tl.where(which == 2, third, first)
    return first


@kernel
def shrink(
    x0: tl.tensor,
    x1: tl.tensor,
    x2: tl.tensor,
    mask0: tl.tensor,
    mask1: tl.tensor,
    mask2: tl.tensor,
    factors: tl.tensor,
    parts: tl.tensor,
    rows: tl.int64,
    splits: tl.int32,
    tiles: tl.int32,
    WIDTH0: tl.constexpr,
    WIDTH1: tl.constexpr,
    WIDTH2: tl.constexpr,
    COUNT: tl.constexpr,
    NARROW: tl.constexpr,
    RANK: tl.constexpr,
    IS_UP: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    RANKS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """Each wide matrix times its factor, in parts of a narrow matrix."""
    first, end, step = own_tiles(tiles, LOOPS)
    for tile in range(first, end, step):
        which, rest = tile % COUNT, tile // COUNT
        split, row = rest % splits, tl.cast(rest // splits, tl.int64) * ROWS
        x, width = _chosen(which, x0, x1, x2), _chosen(which, WIDTH0, WIDTH1, WIDTH2)
        factor = factors + RANK * _chosen(which, 0, WIDTH0, WIDTH0 + WIDTH1)
        total = tl.zeros((ROWS, RANKS), tl.float32)
        begin, stop = own_share(split, splits, width, COLS)
        for strip in range(begin, stop):
            col = strip * COLS
            inside = wide_mask(row, rows, col, width, ROWS, COLS)
            values = load_wide(x, row, col, inside, width)
            if mask0 is not None:
                values = dropped(values, _chosen(which, mask0, mask1, mask2), row, col, inside, width)
            total = dot(values, tl.trans(load_factor(factor, col, width, RANK, IS_UP, RANKS, COLS)), total)
        part = parts + (tl.cast(split, tl.int64) * rows * NARROW + which * RANK)
        pointers, is_inside = narrow_tile(part, row, rows, NARROW, RANK, ROWS, RANKS)
        tl.store(pointers, total, is_inside)


@triton.jit
def _expand(
    out: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    narrow: tl.tensor,
    factor: tl.tensor,
    strip: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    NARROW: tl.constexpr,
    RANK: tl.constexpr,
    IS_UP: tl.constexpr,
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    RANKS: tl.constexpr,
) -> tl.tensor:
    """It gives the strip's number among the later matrices' strips."""
    if WIDTH > 0:
        if (strip >= 0) & (strip < (WIDTH + COLS - 1) // COLS):
            col = strip * COLS
            inside, cols = wide_mask(row, rows, col, WIDTH, ROWS, COLS), col + tl.arange(0, COLS)[None, :]
            left = load_narrow(narrow, row, rows, NARROW, RANK, ROWS, RANKS)
            right = load_factor(factor, col, WIDTH, RANK, IS_UP, RANKS, COLS)
            total = dot(left, right, tl.zeros((ROWS, COLS), tl.float32))
            total = dropped(total, mask, row, col, inside, WIDTH)
            if bias is not None:
                total += tl.load(bias + cols, cols < WIDTH, 0).to(tl.float32)
            if ADDS:
                total += load_wide(out, row, col, inside, WIDTH).to(tl.float32)
            store_tile(out, WIDTH, row, col, inside, total)
    return strip - (WIDTH + COLS - 1) // COLS


@kernel
def expand(
    out0: tl.tensor,
    out1: tl.tensor,
    out2: tl.tensor,
    bias0: tl.tensor,
    bias1: tl.tensor,
    bias2: tl.tensor,
    mask: tl.tensor,
    narrow: tl.tensor,
    factors: tl.tensor,
    rows: tl.int64,
    strips: tl.int32,
    tiles: tl.int32,
    WIDTH0: tl.constexpr,
    WIDTH1: tl.constexpr,
    WIDTH2: tl.constexpr,
    NARROW: tl.constexpr,
    RANK: tl.constexpr,
    IS_UP: tl.constexpr,
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    RANKS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """Each wide matrix becomes its columns of the narrow one times its factor, or ADDS that."""
    first, end, step = own_tiles(tiles, LOOPS)
    for tile in range(first, end, step):
        strip, row = tile % strips, tl.cast(tile // strips, tl.int64) * ROWS
        # fmt: off
        strip = _expand(out0, bias0, mask, narrow, factors, strip, row, rows,
                        WIDTH0, NARROW, RANK, IS_UP, ADDS, ROWS, COLS, RANKS)
        strip = _expand(out1, bias1, None, narrow + RANK, factors + RANK * WIDTH0, strip, row, rows,
                        WIDTH1, NARROW, RANK, IS_UP, ADDS, ROWS, COLS, RANKS)
        _expand(out2, bias2, None, narrow + 2 * RANK, factors + RANK * (WIDTH0 + WIDTH1), strip, row, rows,
                WIDTH2, NARROW, RANK, IS_UP, ADDS, ROWS, COLS, RANKS)
        # fmt: on


@kernel
def outer_products(
    x0: tl.tensor,
    x1: tl.tensor,
    x2: tl.tensor,
    mask0: tl.tensor,
    mask1: tl.tensor,
    mask2: tl.tensor,
    narrow: tl.tensor,
    parts: tl.tensor,
    scale0: tl.float32,
    scale1: tl.float32,
    scale2: tl.float32,
    rows: tl.int64,
    splits: tl.int32,
    strips: tl.int32,
    tiles: tl.int32,
    PART: tl.constexpr,
    WIDTH0: tl.constexpr,
    WIDTH1: tl.constexpr,
    WIDTH2: tl.constexpr,
    NARROW: tl.constexpr,
    RANK: tl.constexpr,
    IS_UP: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    RANKS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """The factors' gradients, in parts: each wide matrix's rows times the narrow one's, summed."""
    SECOND: tl.constexpr = (WIDTH0 + COLS - 1) // COLS
    THIRD: tl.constexpr = SECOND + (WIDTH1 + COLS - 1) // COLS
    first, end, step = own_tiles(tiles, LOOPS)
    for tile in range(first, end, step):
        strip, split = tile % strips, tile // strips
        which = tl.cast(strip >= SECOND, tl.int32) + tl.cast(strip >= THIRD, tl.int32)
        x, width = _chosen(which, x0, x1, x2), _chosen(which, WIDTH0, WIDTH1, WIDTH2)
        col, total = (strip - _chosen(which, 0, SECOND, THIRD)) * COLS, tl.zeros((RANKS, COLS), tl.float32)
        begin, stop = own_share(split, splits, rows, ROWS)
        for block in range(begin, stop):
            row = tl.cast(block, tl.int64) * ROWS
            inside = wide_mask(row, rows, col, width, ROWS, COLS)
            values = load_wide(x, row, col, inside, width)
            if mask0 is not None:
                values = dropped(values, _chosen(which, mask0, mask1, mask2), row, col, inside, width)
            left = load_narrow(narrow + which * RANK, row, rows, NARROW, RANK, ROWS, RANKS)
            total = dot(tl.trans(left), values, total)
        part = parts + (tl.cast(split, tl.int64) * PART + RANK * _chosen(which, 0, WIDTH0, WIDTH0 + WIDTH1))
        store_factor(
            part, col, total * _chosen(which, scale0, scale1, scale2), width, RANK, IS_UP, RANKS, COLS
        )


@triton.jit
def _sum(
    parts: tl.tensor,
    out: tl.tensor,
    tile: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    splits: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    """It gives the tile's number among the later tensors' tiles."""
    if out is not None:
        if (tile >= 0) & (tile * COLS < count):
            places, total = tile * COLS + tl.arange(0, COLS), tl.zeros((ROWS, COLS), tl.float32)
            for first in range(0, splits, ROWS):
                rows = first + tl.arange(0, ROWS)[:, None]
                inside = (rows < splits) & (places < count)[None, :]
                total += tl.load(parts + rows * size + places[None, :], inside, 0.0)
            tl.store(out + places, tl.sum(total, 0).to(out.dtype.element_ty), places < count)
    return tile - (count + COLS - 1) // COLS


@kernel
def sum_parts(
    parts: tl.tensor,
    out0: tl.tensor,
    out1: tl.tensor,
    out2: tl.tensor,
    out3: tl.tensor,
    out4: tl.tensor,
    out5: tl.tensor,
    vectors0: tl.int64,
    vectors1: tl.int64,
    vectors2: tl.int64,
    vectors3: tl.int64,
    vectors4: tl.int64,
    vectors5: tl.int64,
    splits: tl.int32,
    tiles: tl.int32,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """Each part has all the outputs end to end."""
    first, end, step = own_tiles(tiles, LOOPS)
    for tile in range(first, end, step):
        size = tl.cast(vectors0 + vectors1 + vectors2 + vectors3 + vectors4 + vectors5, tl.int64) * VECTOR
        rest = _sum(parts, out0, tl.cast(tile, tl.int64), vectors0 * VECTOR, size, splits, ROWS, COLS)
        later = parts + vectors0 * VECTOR
        rest = _sum(later, out1, rest, vectors1 * VECTOR, size, splits, ROWS, COLS)
        later += vectors1 * VECTOR
        rest = _sum(later, out2, rest, vectors2 * VECTOR, size, splits, ROWS, COLS)
        later += vectors2 * VECTOR
        rest = _sum(later, out3, rest, vectors3 * VECTOR, size, splits, ROWS, COLS)
        later += vectors3 * VECTOR
        rest = _sum(later, out4, rest, vectors4 * VECTOR, size, splits, ROWS, COLS)
        _sum(later + vectors4 * VECTOR, out5, rest, vectors5 * VECTOR, size, splits, ROWS, COLS)
