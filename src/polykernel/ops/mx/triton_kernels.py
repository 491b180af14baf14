"""The conversions' kernels. A tile holds whole blocks: along its rows, or one DOWN each column.

The width arrives in units of VECTOR numbers, and each stride in the elements that so many numbers have.
"""

import triton
import triton.language as tl

from ...runtime.triton_launch import kernel
from ...runtime.triton_tiles import own_tiles, row_mask, tile_pointers
from .triton_codes import decode, encode, scale_byte, size_of


@triton.jit
def _place(  # type: ignore[no-untyped-def]
    pointer: tl.tensor,
    stride: tl.tensor,
    tile: tl.tensor,
    col_tiles: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    SHARED: tl.constexpr,
    DOWN: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
):
    """A tile's pointers and mask, in a tensor that has one element for each SHARED numbers of a block."""
    band, stride = tile // col_tiles, tl.cast(stride, tl.int64)
    unit = tl.cast(tile % col_tiles, tl.int64) * (COLS // VECTOR)
    left = tl.cast(tl.minimum(width - unit, COLS // VECTOR), tl.int32) * VECTOR
    if DOWN:
        bands, height = tl.cast((rows + ROWS - 1) // ROWS, tl.int32), (rows + SHARED - 1) // SHARED
        row = tl.cast(band % bands, tl.int64) * (ROWS // SHARED)
        mask = row_mask(row, height, ROWS // SHARED) & (tl.arange(0, COLS)[None, :] < left)
        # A block fixes the tile's height, so its offsets may need 64 bits.
        base = pointer + ((tl.cast(band // bands, tl.int64) * height + row) * stride + unit) * VECTOR
        offsets = tl.arange(0, ROWS // SHARED).to(tl.int64)[:, None] * (stride * VECTOR)
        pointers = base + offsets + tl.arange(0, COLS)[None, :]
    else:
        row, col = tl.cast(band, tl.int64) * ROWS, tl.cast(tile % col_tiles, tl.int64) * (COLS // SHARED)
        if VECTOR >= SHARED:
            stride, left = stride * (VECTOR // SHARED), left // VECTOR * (VECTOR // SHARED)
        else:
            left = (left + SHARED - 1) // SHARED
        mask = row_mask(row, rows, ROWS) & (tl.arange(0, COLS // SHARED)[None, :] < left)
        pointers = tile_pointers(pointer, stride, row, col, mask)
    return pointers, mask


@kernel
def mx_quantize(
    numbers: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    numbers_stride: tl.int64,
    values_stride: tl.int64,
    scales_stride: tl.int64,
    rows: tl.int64,
    width: tl.int64,
    tiles: tl.int32,
    col_tiles: tl.int32,
    LARGEST: tl.constexpr,
    UP: tl.constexpr,
    AWAY: tl.constexpr,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    BIAS: tl.constexpr,
    DOWN: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    first, end, step = own_tiles(tiles, LOOPS)
    for tile in range(first, end, step):
        source, mask = _place(
            numbers, numbers_stride, tile, col_tiles, rows, width, 1, DOWN, ROWS, COLS, VECTOR
        )
        x = tl.load(source, mask, 0.0).to(tl.float32)
        if DOWN:
            byte = scale_byte(tl.max(size_of(x), 0)[None, :], LARGEST, UP)
            codes = encode(x, byte, BITS, MANTISSA, BIAS, LARGEST, AWAY)
        else:
            blocks = tl.reshape(x, (ROWS, COLS // 32, 32))
            byte = scale_byte(tl.max(size_of(blocks), 2), LARGEST, UP)
            codes = encode(blocks, byte[:, :, None], BITS, MANTISSA, BIAS, LARGEST, AWAY)
        if BITS == 8:
            packed = tl.reshape(codes, (ROWS, COLS))
        elif DOWN:
            halves = tl.reshape(codes, (ROWS // 2, 2, COLS)) << 4 * tl.arange(0, 2)[None, :, None]
            packed = tl.sum(halves, 1)
        else:
            low, high = tl.split(tl.reshape(codes, (ROWS, COLS // 2, 2)))
            packed = low + high * 16
        target, target_mask = _place(
            values, values_stride, tile, col_tiles, rows, width, 8 // BITS, DOWN, ROWS, COLS, VECTOR
        )
        tl.store(target, packed.to(tl.uint8), target_mask)
        slots, slots_mask = _place(
            scales, scales_stride, tile, col_tiles, rows, width, 32, DOWN, ROWS, COLS, VECTOR
        )
        tl.store(slots, byte.to(tl.uint8), slots_mask)


@kernel
def mx_dequantize(
    numbers: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    numbers_stride: tl.int64,
    values_stride: tl.int64,
    scales_stride: tl.int64,
    rows: tl.int64,
    width: tl.int64,
    tiles: tl.int32,
    col_tiles: tl.int32,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    BIAS: tl.constexpr,
    DOWN: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    first, end, step = own_tiles(tiles, LOOPS)
    for tile in range(first, end, step):
        source, mask = _place(
            values, values_stride, tile, col_tiles, rows, width, 8 // BITS, DOWN, ROWS, COLS, VECTOR
        )
        slots, slots_mask = _place(
            scales, scales_stride, tile, col_tiles, rows, width, 32, DOWN, ROWS, COLS, VECTOR
        )
        packed, byte = tl.load(source, mask, 0).to(tl.int32), tl.load(slots, slots_mask, 0).to(tl.int32)
        if BITS == 8:
            codes = packed
        elif DOWN:
            codes = packed[:, None, :] >> 4 * tl.arange(0, 2)[None, :, None]
        else:
            codes = tl.join(packed, packed >> 4)
        if DOWN:
            x = decode(tl.reshape(codes, (ROWS, COLS)), byte, BITS, MANTISSA, BIAS)
        else:
            x = decode(tl.reshape(codes, (ROWS, COLS // 32, 32)), byte[:, :, None], BITS, MANTISSA, BIAS)
        target, target_mask = _place(
            numbers, numbers_stride, tile, col_tiles, rows, width, 1, DOWN, ROWS, COLS, VECTOR
        )
        tl.store(target, tl.reshape(x.to(numbers.dtype.element_ty), (ROWS, COLS)), target_mask)
