"""The group norm kernels: sums for each channel, their totals for each group, and the result.

A group can be megabytes, so it is split among programs. Each part walks through `span` tiles of one sample's
positions, for a block of channels. These are a tile's columns if they are LAST, and else its rows.
Strides arrive in units of VECTOR, and so do the positions unless channels are LAST.
"""

import triton
import triton.language as tl

from ...runtime.triton_launch import kernel
from ...runtime.triton_math import coarse_sigmoid, divide, exp
from ...runtime.triton_tiles import load_tile, own_tiles, row_mask, store_tile


@kernel
def group_norm_walk(
    x: tl.tensor,
    grad: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tensor,
    means: tl.tensor,
    out: tl.tensor,
    first_sums: tl.tensor,
    second_sums: tl.tensor,
    x_stride: tl.int64,
    grad_stride: tl.int64,
    out_stride: tl.int64,
    positions: tl.int64,
    span: tl.int32,
    splits: tl.int32,
    parts: tl.int32,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    LAST: tl.constexpr,
    SILU: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    STAGES: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """Writes `out`, or else two sums for each of the part's channels.

    In forward those are the mean and the squares about it. In backward they are the bias's gradient and the
    weight's, from which the `means` that x's gradient needs are made.
    """
    BLOCK: tl.constexpr = COLS if LAST else ROWS
    RUN: tl.constexpr = ROWS if LAST else COLS
    AXIS: tl.constexpr = 0 if LAST else 1
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    length = tl.cast(positions, tl.int64) * (1 if LAST else VECTOR)
    x_step, grad_step = tl.cast(x_stride, tl.int64) * VECTOR, tl.cast(grad_stride, tl.int64) * VECTOR
    first, end, step = own_tiles(parts, LOOPS)
    for part in range(first, end, step):
        channel, place = part % BLOCKS * BLOCK, part // BLOCKS
        sample, start = tl.cast(place // splits, tl.int64), place % splits * span
        stop = tl.minimum(start + span, tl.cast(tl.cdiv(length, RUN), tl.int32))
        channels = channel + tl.expand_dims(tl.arange(0, BLOCK), AXIS)
        inside = channels < CHANNELS
        group = (sample * (CHANNELS // GROUP) + channels // GROUP) * 2
        if statistics is None:
            # About the first tile's mean, the squares keep their digits.
            row, col, mask = _tile_at(sample, channel, start, length, inside, CHANNELS, LAST, RUN)
            count = tl.minimum(length - tl.cast(start, tl.int64) * RUN, RUN).to(tl.float32)
            centre = tl.expand_dims(tl.sum(load_tile(x, x_step, row, col, mask), AXIS), AXIS) / count
        else:
            centre = tl.load(statistics + group, inside, 0.0)
            inverse = tl.load(statistics + group + 1, inside, 0.0)
            gain = _parameter(weight, channels, inside, 1.0)
            shift = _parameter(bias, channels, inside, 0.0)
        if means is not None:
            mean_grad, projection = (
                tl.load(means + group, inside, 0.0),
                tl.load(means + group + 1, inside, 0.0),
            )
        sums = tl.zeros((ROWS, COLS), tl.float32)
        products = tl.zeros((ROWS, COLS), tl.float32)
        for tile in tl.range(start, stop, num_stages=STAGES):
            row, col, mask = _tile_at(sample, channel, tile, length, inside, CHANNELS, LAST, RUN)
            value = tl.where(mask, load_tile(x, x_step, row, col, mask) - centre, 0.0)
            result = value
            if statistics is not None:
                value *= inverse
                affine = tl.fma(value, gain, shift)
                if grad is None:
                    result = affine
                else:
                    result = load_tile(grad, grad_step, row, col, mask)
                if SILU:
                    if HALF:
                        sigmoid = coarse_sigmoid(affine)
                    else:
                        sigmoid = tl.div_rn(1.0, 1.0 + exp(-affine))
                    if grad is None:
                        result *= sigmoid
                    else:
                        result *= tl.fma(affine * (1.0 - sigmoid), sigmoid, sigmoid)
            if out is None:
                sums += result
                products = tl.fma(result, value, products)
            else:
                if means is not None:
                    result = tl.fma(value, -projection, result * gain - mean_grad) * inverse
                store_tile(out, tl.cast(out_stride, tl.int64) * VECTOR, row, col, mask, result)
        if out is None:
            total = tl.expand_dims(tl.sum(sums, AXIS), AXIS)
            product = tl.expand_dims(tl.sum(products, AXIS), AXIS)
            if statistics is None:
                remainder = total / _count(length, start, span, RUN)
                total, product = centre + remainder, tl.fma(total, -remainder, product)
            tl.store(first_sums + tl.cast(place, tl.int64) * CHANNELS + channels, total, inside)
            tl.store(second_sums + tl.cast(place, tl.int64) * CHANNELS + channels, product, inside)


@triton.jit
def _tile_at(  # type: ignore[no-untyped-def]
    sample: tl.tensor,
    channel: tl.tensor,
    tile: tl.tensor,
    length: tl.tensor,
    inside: tl.tensor,
    CHANNELS: tl.constexpr,
    LAST: tl.constexpr,
    RUN: tl.constexpr,
):
    """Its first row and column, and its mask."""
    position = tl.cast(tile, tl.int64) * RUN
    if LAST:
        row, col, mask = sample * length + position, channel, row_mask(position, length, RUN) & inside
    else:
        present = tl.arange(0, RUN)[None, :] < tl.cast(tl.minimum(length - position, RUN), tl.int32)
        row, col, mask = sample * CHANNELS + channel, position, inside & present
    return row, col, mask


@triton.jit
def _count(length: tl.tensor, start: tl.tensor, span: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The positions of the part that begins with tile `start`."""
    return tl.minimum(length - tl.cast(start, tl.int64) * RUN, tl.cast(span, tl.int64) * RUN).to(tl.float32)


@triton.jit
def _parameter(pointer: tl.tensor, channels: tl.tensor, inside: tl.tensor, ABSENT: tl.constexpr) -> tl.tensor:
    if pointer is None:
        value = tl.full(channels.shape, ABSENT, tl.float32)
    else:
        value = tl.load(pointer + channels, inside, 0.0).to(tl.float32)
    return value


@kernel
def group_norm_totals(
    first_sums: tl.tensor,
    second_sums: tl.tensor,
    weight: tl.tensor,
    totals: tl.tensor,
    length: tl.int64,
    span: tl.int32,
    splits: tl.int32,
    groups: tl.int32,
    eps: tl.float32,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    BACKWARD: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """From the parts' sums to each group's statistics, or in backward its means, in a fixed order."""
    size = tl.cast(length, tl.float32) * GROUP
    first, end, step = own_tiles(groups, LOOPS)
    for group in range(first, end, step):
        row = tl.cast(group // (CHANNELS // GROUP), tl.int64) * splits
        channel = group % (CHANNELS // GROUP) * GROUP
        # Forward's second pass is about the first one's mean, which it also corrects.
        centre = 0.0
        for _ in tl.static_range(1 if BACKWARD else 2):
            sums = tl.zeros((ROWS, COLS), tl.float32)
            products = tl.zeros((ROWS, COLS), tl.float32)
            for col in range(0, GROUP, COLS):
                cols = col + tl.arange(0, COLS)[None, :]
                for split in range(0, splits, ROWS):
                    mask = row_mask(split, splits, ROWS) & (cols < GROUP)
                    total = load_tile(first_sums, CHANNELS, row + split, channel + col, mask)
                    product = load_tile(second_sums, CHANNELS, row + split, channel + col, mask)
                    if BACKWARD:
                        gain = _parameter(weight, channel + cols, cols < GROUP, 1.0)
                        sums, products = tl.fma(total, gain, sums), tl.fma(product, gain, products)
                    else:
                        starts = (split + tl.arange(0, ROWS)[:, None]) * span
                        weighted = tl.where(mask, (total - centre) * _count(length, starts, span, RUN), 0.0)
                        sums += weighted
                        products += tl.fma(weighted, total - centre, product)
            mean = divide(tl.sum(tl.sum(sums, 1), 0), size)
            second = divide(tl.sum(tl.sum(products, 1), 0), size)
            centre += mean
        if not BACKWARD:
            variance = second - mean * mean
            second = tl.rsqrt(tl.where(variance < 0.0, 0.0, variance) + eps)
        tl.store(totals + tl.cast(group, tl.int64) * 2, centre)
        tl.store(totals + tl.cast(group, tl.int64) * 2 + 1, second)
