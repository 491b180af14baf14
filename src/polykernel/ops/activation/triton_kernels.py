"""One forward and one backward kernel for every activation. Widths and strides arrive in units of VECTOR."""

import triton
import triton.language as tl

from ...runtime.triton_launch import kernel
from ...runtime.triton_math import coarse_normal_cdf, coarse_sigmoid, erf, exp, round_to, tanh
from ...runtime.triton_tiles import load_tile, own_tiles, row_mask, store_tile

LOG2_E = tl.constexpr(1.4426950408889634)
SQRT_HALF = tl.constexpr(0.7071067811865476)
SQRT_2_OVER_PI = tl.constexpr(0.7978845608028654)
NORMAL_PEAK = tl.constexpr(0.3989422804014327)
CUBIC = tl.constexpr(0.044715)
QUICK = tl.constexpr(1.702)


@triton.jit
def _logistic(x: tl.tensor, u: tl.tensor, du: tl.tensor, EXACT: tl.constexpr):  # type: ignore[no-untyped-def]
    """`x * sigmoid(u)` and its slope, where `du` is the slope of `u`."""
    if EXACT:
        denominator = 1.0 + exp(-u)
        sigmoid = tl.div_rn(1.0, denominator)
        value = tl.div_rn(x, denominator)
    else:
        sigmoid = coarse_sigmoid(u)
        value = x * sigmoid
    return value, sigmoid * tl.fma(x * (1.0 - sigmoid), du, 1.0)


@triton.jit
def activate(x: tl.tensor, threshold: tl.tensor, FUNCTION: tl.constexpr, EXACT: tl.constexpr):  # type: ignore[no-untyped-def]
    """The activation and its slope. EXACT repeats eager's operations in eager's order."""
    if FUNCTION == "silu":
        value, slope = _logistic(x, x, 1.0, EXACT)
    elif FUNCTION == "gelu_quick":
        value, slope = _logistic(x, x * QUICK, QUICK, EXACT)
    elif FUNCTION == "gelu":
        if EXACT:
            twice_cdf = 1.0 + erf(x * SQRT_HALF)
            cdf, value = 0.5 * twice_cdf, x * 0.5 * twice_cdf
        else:
            cdf = coarse_normal_cdf(x)
            value = x * cdf
        slope = tl.fma(x * NORMAL_PEAK, tl.exp2(x * x * (-0.5 * LOG2_E)), cdf)
    elif FUNCTION == "gelu_tanh":
        square = x * x
        d_inner = tl.fma(square, 3 * CUBIC, 1.0) * SQRT_2_OVER_PI
        if EXACT:
            t = tanh(tl.fma(square * x, CUBIC, x) * SQRT_2_OVER_PI)
            value = 0.5 * x * (1.0 + t)
            slope = tl.fma(0.5 * x * tl.fma(-t, t, 1.0), d_inner, 0.5 * (1.0 + t))
        else:
            twice_inner = x * tl.fma(square, 2 * SQRT_2_OVER_PI * CUBIC, 2 * SQRT_2_OVER_PI)
            value, slope = _logistic(x, twice_inner, 2.0 * d_inner, EXACT)
    elif FUNCTION == "relu_squared":
        positive = tl.where(x <= 0.0, 0.0, x)
        value, slope = positive * positive, positive + positive
    elif FUNCTION == "identity":
        value, slope = x, tl.full(x.shape, 1.0, tl.float32)
    else:
        value = tl.where(x <= threshold, 0.0, x)
        slope = tl.where(x <= threshold, 0.0, 1.0)
    return value, slope


@triton.jit
def _locate(  # type: ignore[no-untyped-def]
    tile: tl.tensor,
    col_tiles: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
):
    """A tile's first row, first column and mask."""
    row = tl.cast(tile // col_tiles, tl.int64) * ROWS
    col = tl.cast(tile % col_tiles, tl.int64) * (COLS // VECTOR)
    cols_left = tl.cast(tl.minimum(width - col, COLS // VECTOR), tl.int32) * VECTOR
    return row, col * VECTOR, row_mask(row, rows, ROWS) & (tl.arange(0, COLS)[None, :] < cols_left)


@kernel
def activation_forward(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.int64,
    up_stride: tl.int64,
    out_stride: tl.int64,
    rows: tl.int64,
    width: tl.int64,
    tiles: tl.int32,
    col_tiles: tl.int32,
    threshold: tl.float32,
    FUNCTION: tl.constexpr,
    EXACT: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    first, end, step = own_tiles(tiles, LOOPS)
    for tile in range(first, end, step):
        row, col, mask = _locate(tile, col_tiles, rows, width, ROWS, COLS, VECTOR)
        x = load_tile(gate, tl.cast(gate_stride, tl.int64) * VECTOR, row, col, mask)
        if up is not None:
            factor = load_tile(up, tl.cast(up_stride, tl.int64) * VECTOR, row, col, mask)
        value, _ = activate(x, threshold, FUNCTION, EXACT)
        if up is not None:
            value = round_to(value, gate) * factor
        store_tile(out, tl.cast(out_stride, tl.int64) * VECTOR, row, col, mask, value)


@kernel
def activation_backward(
    grad: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    d_gate: tl.tensor,
    d_up: tl.tensor,
    out: tl.tensor,
    grad_stride: tl.int64,
    gate_stride: tl.int64,
    up_stride: tl.int64,
    d_gate_stride: tl.int64,
    d_up_stride: tl.int64,
    out_stride: tl.int64,
    rows: tl.int64,
    width: tl.int64,
    tiles: tl.int32,
    col_tiles: tl.int32,
    threshold: tl.float32,
    FUNCTION: tl.constexpr,
    EXACT: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    first, end, step = own_tiles(tiles, LOOPS)
    for tile in range(first, end, step):
        row, col, mask = _locate(tile, col_tiles, rows, width, ROWS, COLS, VECTOR)
        upstream = load_tile(grad, tl.cast(grad_stride, tl.int64) * VECTOR, row, col, mask)
        x = load_tile(gate, tl.cast(gate_stride, tl.int64) * VECTOR, row, col, mask)
        d_value = upstream
        if up is not None:
            factor = load_tile(up, tl.cast(up_stride, tl.int64) * VECTOR, row, col, mask)
            d_value = round_to(upstream * factor, gate)
        value, slope = activate(x, threshold, FUNCTION, EXACT)
        if out is not None:
            result = round_to(value, gate) * factor
            store_tile(out, tl.cast(out_stride, tl.int64) * VECTOR, row, col, mask, result)
        if d_up is not None:
            # Autograd would have saved the rounded activation.
            d_factor = upstream * round_to(value, gate)
            store_tile(d_up, tl.cast(d_up_stride, tl.int64) * VECTOR, row, col, mask, d_factor)
        if d_gate is not None:
            if FUNCTION == "fatrelu" or FUNCTION == "relu_squared":
                # Eager selects, so an infinite gradient stops.
                d_value = tl.where(slope == 0.0, 0.0, d_value)
            store_tile(d_gate, tl.cast(d_gate_stride, tl.int64) * VECTOR, row, col, mask, d_value * slope)
