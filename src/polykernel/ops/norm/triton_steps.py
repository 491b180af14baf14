"""The arithmetic that the norm kernels share. Tiles are fp32, and zero where masked."""

import triton
import triton.language as tl

from ...runtime.triton_math import ASCEND, INTERPRETED, round_to
from ...runtime.triton_tiles import load_tile


@triton.jit
def load_input(
    x: tl.tensor,
    residual: tl.tensor,
    total: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """What is normalised: `x`, or its rounded sum with the residual."""
    value = load_tile(x, x_stride, row, col, mask)
    if residual is not None:
        value = round_to(value + load_tile(residual, residual_stride, row, col, mask), total)
    return value


@triton.jit
def load_parameter(parameter: tl.tensor, col: tl.tensor, like: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """One copy for each row of `like`, which lets the threads load it as they load that tile."""
    cols = col + tl.arange(0, like.shape[1])[None, :]
    if not ASCEND:
        cols = tl.broadcast_to(cols, like.shape)
    return tl.load(parameter + cols, cols < WIDTH, 0.0).to(tl.float32)


@triton.jit
def load_scale(
    weight: tl.tensor,
    offset: tl.tensor,
    col: tl.tensor,
    like: tl.tensor,
    WIDTH: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
) -> tl.tensor:
    scale = load_parameter(weight, col, like, WIDTH)
    if OFFSET:
        scale += offset
        if ROUNDS_FIRST:
            scale = round_to(scale, weight)
    return scale


@triton.jit
def row_sum(value: tl.tensor) -> tl.tensor:
    return tl.sum(value, 1)[:, None]


@triton.jit
def row_sums(first: tl.tensor, second: tl.tensor):  # type: ignore[no-untyped-def]
    """Two sums for the price of one exchange between threads."""
    if ASCEND:  # It would pad each pair to 32 bytes.
        first, second = tl.sum(first, 1), tl.sum(second, 1)
    else:
        both = tl.join(first, second)
        if INTERPRETED:
            both = both.to(tl.float64)  # NumPy adds along this axis one by one, where a GPU adds in a tree.
        first, second = tl.split(tl.sum(both, 1).to(tl.float32))
    return first[:, None], second[:, None]


@triton.jit
def trim(value: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Zero beyond the width, as it is already. Saying so lets the compiler drop the arithmetic there."""
    return tl.where(tl.arange(0, value.shape[1])[None, :] < WIDTH, value, 0.0)


@triton.jit
def mean_of(total: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """A product corrected by its remainder: cheaper than division, and exact for a multiple of the width."""
    mean = total * (1.0 / WIDTH)
    return tl.fma(tl.fma(mean, -1.0 * WIDTH, total), 1.0 / WIDTH, mean)


@triton.jit
def centred(value: tl.tensor, total: tl.tensor, source: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Less its mean. Where a sum of `source`'s dtype rounds, a second pass makes a constant row zero."""
    value = trim(value - mean_of(total, WIDTH), WIDTH)
    if WIDTH << source.dtype.element_ty.fp_mantissa_width > 2**23:
        value = trim(value - mean_of(row_sum(value), WIDTH), WIDTH)
    return value


@triton.jit
def inverse_root(squares: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(squares * (1.0 / WIDTH) + eps)


@triton.jit
def affine(
    normed: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    offset: tl.tensor,
    col: tl.tensor,
    WIDTH: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
) -> tl.tensor:
    """`normed * (offset + weight) + bias`. `source` points to the dtype that was normalised."""
    if weight is not None:
        scale = load_scale(weight, offset, col, normed, WIDTH, OFFSET, ROUNDS_FIRST)
        if ROUNDS_FIRST:
            normed = round_to(normed, source)
        if bias is not None:
            normed = tl.fma(normed, scale, load_parameter(bias, col, normed, WIDTH))
        else:
            normed *= scale
    elif bias is not None:
        normed += load_parameter(bias, col, normed, WIDTH)
    return normed


@triton.jit
def through_weight(
    grad: tl.tensor,
    weight: tl.tensor,
    offset: tl.tensor,
    col: tl.tensor,
    WIDTH: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
) -> tl.tensor:
    """The gradient of the normalised value."""
    if weight is not None:
        grad *= load_scale(weight, offset, col, grad, WIDTH, OFFSET, ROUNDS_FIRST)
    return grad


@triton.jit
def scaled(
    normed: tl.tensor,
    weight: tl.tensor,
    offset: tl.tensor,
    like: tl.tensor,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
) -> tl.tensor:
    """An RMS norm's last step, for a kernel that goes on with it. All its tensors have `like`'s dtype."""
    if OFFSET:
        weight += offset
    if ROUNDS_FIRST:
        normed, weight = round_to(normed, like), round_to(weight, like)
    return round_to(normed * weight, like)
