"""The modulation kernels. Strides arrive in units of VECTOR, and a tile lies within one sample.

A row that fits a tile is read once. For the norm of a wider one, `modulation_statistics` runs first.
"""

import triton
import triton.language as tl

from ...runtime.triton_launch import kernel
from ...runtime.triton_math import round_to
from ...runtime.triton_tiles import load_tile, own_tiles, row_mask, store_tile
from ..norm.triton_kernels import wide_statistics
from ..norm.triton_steps import (
    centred,
    inverse_root,
    load_parameter,
    load_scale,
    mean_of,
    row_sum,
    row_sums,
    trim,
)

# A wide row's mean and inverse deviation; and the means of its normed value's gradient and of their product.
STATISTICS = tl.constexpr(4)


@triton.jit
def _start(pointer: tl.tensor, stride: tl.tensor, sample: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    return pointer + sample * tl.cast(stride, tl.int64) * VECTOR


@triton.jit
def _load(
    pointer: tl.tensor,
    sample_stride: tl.tensor,
    stride: tl.tensor,
    sample: tl.tensor,
    token: tl.tensor,
    col: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    start = _start(pointer, sample_stride, sample, VECTOR)
    return trim(load_tile(start, tl.cast(stride, tl.int64) * VECTOR, token, col, mask), WIDTH)


@triton.jit
def _first_col(tile: tl.tensor, WIDTH: tl.constexpr, COLS: tl.constexpr):  # type: ignore[no-untyped-def]
    """And the tile's number among those with its columns. For whole rows, the compiler sees the constant."""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    if ACROSS == 1:
        col = 0
    else:
        col = tile % ACROSS * COLS
    return col, tile // ACROSS


@kernel
def modulation_forward(
    x: tl.tensor,
    branch: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    statistics: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    x_sample: tl.int64,
    x_stride: tl.int64,
    branch_sample: tl.int64,
    branch_stride: tl.int64,
    gate_stride: tl.int64,
    scale_stride: tl.int64,
    shift_stride: tl.int64,
    tokens: tl.int64,
    sample_tiles: tl.int32,
    tiles: tl.int32,
    eps: tl.float32,
    offset: tl.float32,
    WIDTH: tl.constexpr,
    NORMS: tl.constexpr,
    CENTRED: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    first, end, step = own_tiles(tiles, LOOPS)
    for tile in range(first, end, step):
        col, place = _first_col(tile, WIDTH, COLS)
        sample = tl.cast(place // sample_tiles, tl.int64)
        token = tl.cast(place % sample_tiles, tl.int64) * ROWS
        row = sample * tokens + token
        mask = row_mask(token, tokens, ROWS) & (col + tl.arange(0, COLS)[None, :] < WIDTH)
        value = _load(x, x_sample, x_stride, sample, token, col, mask, WIDTH, VECTOR)
        if gate is not None:
            added = _load(branch, branch_sample, branch_stride, sample, token, col, mask, WIDTH, VECTOR)
            opening = load_parameter(_start(gate, gate_stride, sample, VECTOR), col, value, WIDTH)
            value = trim(round_to(tl.fma(opening, added, value), total), WIDTH)
            store_tile(total, WIDTH, row, col, mask, value)
        if scale is not None:
            if statistics is not None:
                known = statistics + row * STATISTICS
                value = (value - tl.load(known)) * tl.load(known + 1)
            elif NORMS:
                if CENTRED:
                    value = centred(value, row_sum(value), x if total is None else total, WIDTH)
                value *= inverse_root(row_sum(value * value), eps, WIDTH)
            factor = load_scale(
                _start(scale, scale_stride, sample, VECTOR), offset, col, value, WIDTH, True, True
            )
            if shift is not None:
                bias = load_parameter(_start(shift, shift_stride, sample, VECTOR), col, value, WIDTH)
                value = tl.fma(value, factor, bias)
            else:
                value *= factor
            store_tile(out, WIDTH, row, col, mask, value)


@kernel
def modulation_backward(
    grad: tl.tensor,
    grad_total: tl.tensor,
    total: tl.tensor,
    branch: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    statistics: tl.tensor,
    d_total: tl.tensor,
    d_branch: tl.tensor,
    gate_sums: tl.tensor,
    scale_sums: tl.tensor,
    shift_sums: tl.tensor,
    grad_sample: tl.int64,
    grad_stride: tl.int64,
    bypass_sample: tl.int64,
    bypass_stride: tl.int64,
    total_sample: tl.int64,
    total_stride: tl.int64,
    branch_sample: tl.int64,
    branch_stride: tl.int64,
    gate_stride: tl.int64,
    scale_stride: tl.int64,
    tokens: tl.int64,
    splits: tl.int32,
    parts: tl.int32,
    eps: tl.float32,
    offset: tl.float32,
    WIDTH: tl.constexpr,
    NORMS: tl.constexpr,
    CENTRED: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    STAGES: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """A sample's tiles are dealt to `splits` parts, each with its own row of `*_sums`."""
    first, end, step = own_tiles(parts, LOOPS)
    for part in range(first, end, step):
        col, place = _first_col(part, WIDTH, COLS)
        sample = tl.cast(place // splits, tl.int64)
        inside = col + tl.arange(0, COLS)[None, :] < WIDTH
        d_gate = tl.zeros((ROWS, COLS), tl.float32)
        d_scale = tl.zeros((ROWS, COLS), tl.float32)
        d_shift = tl.zeros((ROWS, COLS), tl.float32)
        if gate is not None:
            opening = trim(
                load_parameter(_start(gate, gate_stride, sample, VECTOR), col, d_gate, WIDTH), WIDTH
            )
        if scale is not None:
            scales = _start(scale, scale_stride, sample, VECTOR)
            factor = trim(load_scale(scales, offset, col, d_scale, WIDTH, True, True), WIDTH)
        tiles = tl.cast(tl.cdiv(tokens, ROWS), tl.int32)
        for tile in tl.range(place % splits, tiles, splits, num_stages=STAGES):
            token = tl.cast(tile, tl.int64) * ROWS
            row = sample * tokens + token
            present = row_mask(token, tokens, ROWS)
            mask = present & inside
            if grad_total is not None:
                bypass = _load(
                    grad_total, bypass_sample, bypass_stride, sample, token, col, mask, WIDTH, VECTOR
                )
            if branch is not None:
                added = _load(branch, branch_sample, branch_stride, sample, token, col, mask, WIDTH, VECTOR)
            if grad is None:
                result = bypass
            else:
                upstream = _load(grad, grad_sample, grad_stride, sample, token, col, mask, WIDTH, VECTOR)
                result = upstream * factor
                if total is not None:
                    value = _load(total, total_sample, total_stride, sample, token, col, mask, WIDTH, VECTOR)
                    if NORMS:
                        value, result = _through_norm(
                            value, result, total, statistics, row, present, eps, WIDTH, CENTRED
                        )
                    d_scale = trim(tl.fma(upstream, value, d_scale), WIDTH)
                d_shift = trim(d_shift + upstream, WIDTH)
                if grad_total is not None:
                    result += bypass
            if d_total is not None:
                store_tile(d_total, WIDTH, row, col, mask, result)
            if d_branch is not None:
                store_tile(d_branch, WIDTH, row, col, mask, result * opening)
            if branch is not None:
                d_gate = trim(tl.fma(result, added, d_gate), WIDTH)
        own = tl.cast(place, tl.int64)
        if gate_sums is not None:
            store_tile(gate_sums, WIDTH, own, col, inside, tl.sum(d_gate, 0)[None, :])
        if scale_sums is not None:
            store_tile(scale_sums, WIDTH, own, col, inside, tl.sum(d_scale, 0)[None, :])
        if shift_sums is not None:
            store_tile(shift_sums, WIDTH, own, col, inside, tl.sum(d_shift, 0)[None, :])


@triton.jit
def _through_norm(  # type: ignore[no-untyped-def]
    value: tl.tensor,
    d_normed: tl.tensor,
    source: tl.tensor,
    statistics: tl.tensor,
    row: tl.tensor,
    present: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
):
    """The normed value, and the gradient of what was normalised."""
    if statistics is not None:
        known = statistics + row * STATISTICS
        scale = tl.load(known + 1)
        normed = (value - tl.load(known)) * scale
        result = tl.fma(normed, -tl.load(known + 3), d_normed - tl.load(known + 2)) * scale
    else:
        if CENTRED:
            total, d_total = row_sums(value, d_normed)
            value = centred(value, total, source, WIDTH)
        squares, products = row_sums(value * value, d_normed * value)
        # With eps = 0, an absent row's scale would be infinite and spoil the sums.
        scale = tl.where(present, inverse_root(squares, eps, WIDTH), 0.0)
        normed = value * scale
        if CENTRED:
            d_normed -= mean_of(d_total, WIDTH)
        result = tl.fma(normed, products * scale * (-1.0 / WIDTH), d_normed) * scale
    return normed, result


@kernel
def modulation_statistics(
    x: tl.tensor,
    grad: tl.tensor,
    scale: tl.tensor,
    statistics: tl.tensor,
    x_sample: tl.int64,
    x_stride: tl.int64,
    grad_sample: tl.int64,
    grad_stride: tl.int64,
    scale_stride: tl.int64,
    tokens: tl.int32,
    rows: tl.int32,
    eps: tl.float32,
    offset: tl.float32,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    first, end, step = own_tiles(rows, LOOPS)
    for row in range(first, end, step):
        sample, token = tl.cast(row // tokens, tl.int64), tl.cast(row % tokens, tl.int64)
        present = row_mask(token, tokens, 1)
        start, x_step = _start(x, x_sample, sample, VECTOR), tl.cast(x_stride, tl.int64) * VECTOR
        mean, inverse = wide_statistics(
            start, None, None, x_step, 0, token, present, eps, WIDTH, CENTRED, COLS
        )
        known = statistics + tl.cast(row, tl.int64) * STATISTICS + tl.zeros((1, 1), tl.int32)
        tl.store(known, mean)
        tl.store(known + 1, inverse)
        if grad is not None:
            scales = _start(scale, scale_stride, sample, VECTOR)
            sums = tl.zeros((1, COLS), tl.float32)
            products = tl.zeros((1, COLS), tl.float32)
            for col in range(0, WIDTH, COLS):
                mask = col + tl.arange(0, COLS)[None, :] < WIDTH
                normed = (load_tile(start, x_step, token, col, mask) - mean) * inverse
                d_normed = _load(grad, grad_sample, grad_stride, sample, token, col, mask, WIDTH, VECTOR)
                d_normed *= load_scale(scales, offset, col, normed, WIDTH, True, True)
                products = tl.fma(d_normed, normed, products)
                if CENTRED:
                    sums += d_normed
            tl.store(known + 2, mean_of(row_sum(sums), WIDTH))
            tl.store(known + 3, row_sum(products) * (1.0 / WIDTH))


@kernel
def sample_sums(
    first_sums: tl.tensor,
    second_sums: tl.tensor,
    third_sums: tl.tensor,
    first_out: tl.tensor,
    second_out: tl.tensor,
    third_out: tl.tensor,
    splits: tl.int32,
    tiles: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """Adds up each sample's `splits` rows in a fixed order, for up to three gradients."""
    first, end, step = own_tiles(tiles, LOOPS)
    for tile in range(first, end, step):
        col, sample = _first_col(tile, WIDTH, COLS)
        if first_out is not None:
            _sum_splits(first_sums, first_out, tl.cast(sample, tl.int64), splits, col, WIDTH, ROWS, COLS)
        if second_out is not None:
            _sum_splits(second_sums, second_out, tl.cast(sample, tl.int64), splits, col, WIDTH, ROWS, COLS)
        if third_out is not None:
            _sum_splits(third_sums, third_out, tl.cast(sample, tl.int64), splits, col, WIDTH, ROWS, COLS)


@triton.jit
def _sum_splits(
    sums: tl.tensor,
    out: tl.tensor,
    sample: tl.tensor,
    splits: tl.tensor,
    col: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    inside = col + tl.arange(0, COLS)[None, :] < WIDTH
    total = tl.zeros((ROWS, COLS), tl.float32)
    for split in range(0, splits, ROWS):
        total += load_tile(sums, WIDTH, sample * splits + split, col, row_mask(split, splits, ROWS) & inside)
    store_tile(out, WIDTH, sample, col, inside, tl.sum(total, 0)[None, :])
