"""The norm kernels. Strides arrive in units of VECTOR.

A row that fits a tile is read once and stays on chip. A wider one is read again for each pass.
The width is a constant, so the compiler drops the part of a tile that lies beyond it.
"""

import triton
import triton.language as tl

from ...runtime.triton_launch import kernel
from ...runtime.triton_tiles import load_tile, own_tiles, row_mask, store_tile
from .triton_steps import (
    affine,
    centred,
    inverse_root,
    load_input,
    load_scale,
    mean_of,
    row_sum,
    row_sums,
    through_weight,
    trim,
)


@triton.jit
def _mask(present: tl.tensor, col: tl.tensor, WIDTH: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    return present & (col + tl.arange(0, COLS)[None, :] < WIDTH)


@kernel
def norm_forward(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    x_stride: tl.int64,
    residual_stride: tl.int64,
    rows: tl.int64,
    eps: tl.float32,
    offset: tl.float32,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    x_step = tl.cast(x_stride, tl.int64) * VECTOR
    residual_step = tl.cast(residual_stride, tl.int64) * VECTOR
    if total is None:
        source = x
    else:
        source = total
    first, end, step = own_tiles(tl.cast(tl.cdiv(rows, ROWS), tl.int32), LOOPS)
    for tile in range(first, end, step):
        row = tl.cast(tile, tl.int64) * ROWS
        present = row_mask(row, rows, ROWS)
        if WIDTH <= COLS:
            mask = _mask(present, 0, WIDTH, COLS)
            value = trim(load_input(x, residual, total, x_step, residual_step, row, 0, mask), WIDTH)
            if total is not None:
                store_tile(total, WIDTH, row, 0, mask, value)
            if CENTRED:
                value = centred(value, row_sum(value), source, WIDTH)
            normed = value * inverse_root(row_sum(value * value), eps, WIDTH)
            result = affine(normed, source, weight, bias, offset, 0, WIDTH, OFFSET, ROUNDS_FIRST)
            store_tile(out, WIDTH, row, 0, mask, result)
        else:
            mean, scale = wide_statistics(
                x, residual, total, x_step, residual_step, row, present, eps, WIDTH, CENTRED, COLS
            )
            for col in range(0, WIDTH, COLS):
                mask = _mask(present, col, WIDTH, COLS)
                value = load_input(x, residual, total, x_step, residual_step, row, col, mask)
                if total is not None:
                    store_tile(total, WIDTH, row, col, mask, value)
                normed = (value - mean) * scale
                result = affine(normed, source, weight, bias, offset, col, WIDTH, OFFSET, ROUNDS_FIRST)
                store_tile(out, WIDTH, row, col, mask, result)


@triton.jit
def wide_statistics(  # type: ignore[no-untyped-def]
    x: tl.tensor,
    residual: tl.tensor,
    total: tl.tensor,
    x_step: tl.tensor,
    residual_step: tl.tensor,
    row: tl.tensor,
    present: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    COLS: tl.constexpr,
):
    """One wide row's mean (zero unless CENTRED) and the inverse root of its mean square about that."""
    mean = tl.zeros((1, 1), tl.float32)
    if CENTRED:
        for _pass in range(2):  # The second takes out the first one's rounding.
            sums = tl.zeros((1, COLS), tl.float32)
            for col in range(0, WIDTH, COLS):
                mask = _mask(present, col, WIDTH, COLS)
                value = load_input(x, residual, total, x_step, residual_step, row, col, mask)
                sums += tl.where(mask, value - mean, 0.0)
            mean += mean_of(row_sum(sums), WIDTH)
    squares = tl.zeros((1, COLS), tl.float32)
    for col in range(0, WIDTH, COLS):
        mask = _mask(present, col, WIDTH, COLS)
        value = tl.where(
            mask, load_input(x, residual, total, x_step, residual_step, row, col, mask) - mean, 0.0
        )
        squares = tl.fma(value, value, squares)
    return mean, inverse_root(row_sum(squares), eps, WIDTH)


@kernel
def norm_backward(
    grad: tl.tensor,
    grad_total: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    weight_sums: tl.tensor,
    bias_sums: tl.tensor,
    grad_stride: tl.int64,
    grad_total_stride: tl.int64,
    x_stride: tl.int64,
    rows: tl.int64,
    eps: tl.float32,
    offset: tl.float32,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each program sums the parameters' gradients over its rows, into its own row of `*_sums`."""
    grad_step = tl.cast(grad_stride, tl.int64) * VECTOR
    grad_total_step = tl.cast(grad_total_stride, tl.int64) * VECTOR
    x_step = tl.cast(x_stride, tl.int64) * VECTOR
    d_weight = tl.zeros((ROWS, COLS), tl.float32)
    d_bias = tl.zeros((ROWS, COLS), tl.float32)
    if weight is not None:
        factor = trim(load_scale(weight, offset, 0, d_weight, WIDTH, OFFSET, ROUNDS_FIRST), WIDTH)
    tiles = tl.cast(tl.cdiv(rows, ROWS), tl.int32)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        row = tl.cast(tile, tl.int64) * ROWS
        present = row_mask(row, rows, ROWS)
        mask = _mask(present, 0, WIDTH, COLS)
        value = trim(load_tile(x, x_step, row, 0, mask), WIDTH)
        upstream = trim(load_tile(grad, grad_step, row, 0, mask), WIDTH)
        if grad_total is not None:
            bypass = load_tile(grad_total, grad_total_step, row, 0, mask)
        d_normed = upstream
        if weight is not None:
            d_normed *= factor
        if CENTRED:
            total, d_total = row_sums(value, d_normed)
            value = centred(value, total, x, WIDTH)
        squares, products = row_sums(value * value, d_normed * value)
        # With eps = 0, an absent row's scale would be infinite and spoil the sums.
        scale = tl.where(present, inverse_root(squares, eps, WIDTH), 0.0)
        normed = value * scale
        if dx is not None:
            if CENTRED:
                d_normed -= mean_of(d_total, WIDTH)
            result = tl.fma(normed, products * scale * (-1.0 / WIDTH), d_normed) * scale
            if grad_total is not None:
                result += bypass
            store_tile(dx, WIDTH, row, 0, mask, result)
        d_weight = trim(tl.fma(upstream, normed, d_weight), WIDTH)
        d_bias += upstream
    own = tl.cast(tl.program_id(0), tl.int64)
    inside = tl.arange(0, COLS)[None, :] < WIDTH
    if weight_sums is not None:
        store_tile(weight_sums, WIDTH, own, 0, inside, tl.sum(d_weight, 0)[None, :])
    if bias_sums is not None:
        store_tile(bias_sums, WIDTH, own, 0, inside, tl.sum(d_bias, 0)[None, :])


@kernel
def wide_norm_backward(
    grad: tl.tensor,
    grad_total: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    weight_sums: tl.tensor,
    bias_sums: tl.tensor,
    grad_stride: tl.int64,
    grad_total_stride: tl.int64,
    x_stride: tl.int64,
    rows: tl.int64,
    eps: tl.float32,
    offset: tl.float32,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """As `norm_backward`, one row at a time, with the running sums in memory."""
    grad_step = tl.cast(grad_stride, tl.int64) * VECTOR
    grad_total_step = tl.cast(grad_total_stride, tl.int64) * VECTOR
    x_step = tl.cast(x_stride, tl.int64) * VECTOR
    own = tl.cast(tl.program_id(0), tl.int64)
    for tile in range(tl.program_id(0), tl.cast(rows, tl.int32), tl.num_programs(0)):
        row = tl.cast(tile, tl.int64)
        present = row_mask(row, rows, ROWS)
        mean, scale = wide_statistics(x, None, None, x_step, 0, row, present, eps, WIDTH, CENTRED, COLS)
        started = row_mask(own, row, ROWS)  # False for this program's first row.
        products = tl.zeros((1, COLS), tl.float32)
        sums = tl.zeros((1, COLS), tl.float32)
        for col in range(0, WIDTH, COLS):
            mask = _mask(present, col, WIDTH, COLS)
            normed = (load_tile(x, x_step, row, col, mask) - mean) * scale
            upstream = load_tile(grad, grad_step, row, col, mask)
            d_normed = through_weight(upstream, weight, offset, col, WIDTH, OFFSET, ROUNDS_FIRST)
            products = tl.fma(d_normed, normed, products)
            sums += d_normed
            if weight_sums is not None:
                _accumulate(weight_sums, own, col, mask, started, upstream * normed, WIDTH)
            if bias_sums is not None:
                _accumulate(bias_sums, own, col, mask, started, upstream, WIDTH)
        if dx is not None:
            along = row_sum(products) * (1.0 / WIDTH)
            shift = mean_of(row_sum(sums), WIDTH)
            for col in range(0, WIDTH, COLS):
                mask = _mask(present, col, WIDTH, COLS)
                normed = (load_tile(x, x_step, row, col, mask) - mean) * scale
                upstream = load_tile(grad, grad_step, row, col, mask)
                d_normed = through_weight(upstream, weight, offset, col, WIDTH, OFFSET, ROUNDS_FIRST)
                if CENTRED:
                    d_normed -= shift
                result = tl.fma(normed, -along, d_normed) * scale
                if grad_total is not None:
                    result += load_tile(grad_total, grad_total_step, row, col, mask)
                store_tile(dx, WIDTH, row, col, mask, result)
        tl.debug_barrier()  # The next row may read a sum that another thread wrote.


@triton.jit
def _accumulate(
    sums: tl.tensor,
    own: tl.tensor,
    col: tl.tensor,
    mask: tl.tensor,
    started: tl.tensor,
    value: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    store_tile(sums, WIDTH, own, col, mask, load_tile(sums, WIDTH, own, col, mask & started) + value)


@kernel
def column_sums(
    sums: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Adds up the programs' rows in a fixed order, so that the same input gives the same bits."""
    for col in range(tl.program_id(0) * COLS, WIDTH, tl.num_programs(0) * COLS):
        inside = col + tl.arange(0, COLS)[None, :] < WIDTH
        total = tl.zeros((ROWS, COLS), tl.float32)
        for row in range(0, rows, ROWS):
            total += load_tile(sums, WIDTH, tl.cast(row, tl.int64), col, row_mask(row, rows, ROWS) & inside)
        store_tile(out, WIDTH, 0, col, inside, tl.sum(total, 0)[None, :])
