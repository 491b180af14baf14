"""One kernel for forward and backward. x's stride arrives in units of VECTOR, the other lengths of HALF."""

from math import gcd

import triton.language as tl

from ...hardware import describe, plan_grid, plan_stream
from ...runtime.plan import VECTOR_BYTES, Buffer, Plan, Rows, joined_extent
from ...runtime.triton_launch import kernel, launch
from ...runtime.triton_math import coarse_sigmoid, exp, round_to
from ...runtime.triton_tiles import load_tile, own_tiles, row_mask, store_tile


def run(plan: Plan, x: Rows, result: Rows, d_x: Buffer | None, alpha: float, limit: float) -> None:
    chip, size, width = describe(plan.device), x.buffer.dtype.itemsize, x.buffer.shape[-1]
    rows, pairs = joined_extent(result, x)
    # A thread's results are half as wide as its pairs. Wider ones would have to change threads.
    vector = gcd(VECTOR_BYTES // size, width, x.stride, 2 * result.stride)
    tile = plan_stream(
        chip,
        width=None if x.is_dense and result.is_dense else width,
        row_stride=max(x.stride, result.stride, width),
        element_bytes=size // 2,  # Each pair makes one result.
        live_copies=16,
        thread_elements=4 * VECTOR_BYTES // size,  # Two accesses for the gates, and two for the rest.
    )
    tiles, half = tile.count(rows, 2 * pairs), max(1, vector // 2)
    sizes = x.stride // vector, result.stride // half, rows, pairs // half, tiles, tile.count(1, 2 * pairs)
    launch(
        plan,
        clamped_swiglu,
        grid=plan_grid(chip, tiles),
        tile=tile,
        pointers=[x.buffer, result.buffer, d_x],
        scalars=[*sizes, alpha, limit],
        flush_subnormals=size < 4,
        PAIRS=tile.cols // 2,
        VECTOR=vector,
        HALF=half,
    )


@kernel
def clamped_swiglu(
    x: tl.tensor,
    result: tl.tensor,
    d_x: tl.tensor,
    x_stride: tl.int64,
    result_stride: tl.int64,
    rows: tl.int64,
    pairs: tl.int64,
    tiles: tl.int32,
    col_tiles: tl.int32,
    alpha: tl.float32,
    limit: tl.float32,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    VECTOR: tl.constexpr,
    HALF: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """Writes `result`. With `d_x`, it instead reads the result's gradient from there."""
    first, end, step = own_tiles(tiles, LOOPS)
    for tile in range(first, end, step):
        row = tl.cast(tile // col_tiles, tl.int64) * ROWS
        unit = tl.cast(tile % col_tiles, tl.int64) * (PAIRS // HALF)
        pair, left = unit * HALF, tl.cast(tl.minimum(pairs - unit, PAIRS // HALF), tl.int32) * HALF
        present = row_mask(row, rows, ROWS)
        mask = present & (tl.arange(0, PAIRS)[None, :] < left)
        both_mask = present & (tl.arange(0, 2 * PAIRS)[None, :] < 2 * left)
        both = load_tile(x, tl.cast(x_stride, tl.int64) * VECTOR, row, 2 * pair, both_mask)
        if d_x is not None:
            grad = load_tile(result, tl.cast(result_stride, tl.int64) * HALF, row, pair, mask)
        given_gate, given_linear = tl.split(tl.reshape(both, (ROWS, PAIRS, 2)))
        # Comparisons keep a NaN, which a minimum would drop.
        gate = tl.where(given_gate > limit, limit, given_gate)
        linear = tl.where(given_linear > limit, limit, given_linear)
        factor = tl.where(linear < -limit, -limit, linear) + 1.0
        if x.dtype.element_ty == tl.float32:
            sigmoid = tl.div_rn(1.0, 1.0 + exp(-(gate * alpha)))
        else:
            sigmoid = coarse_sigmoid(gate * alpha)
        value = round_to(gate * sigmoid, x)
        if d_x is None:
            store_tile(result, tl.cast(result_stride, tl.int64) * HALF, row, pair, mask, value * factor)
        else:
            slope = tl.fma(gate * (1.0 - sigmoid), sigmoid * alpha, sigmoid)
            d_gate = tl.where(given_gate <= limit, grad * factor * slope, 0.0)
            d_linear = tl.where(tl.abs(given_linear) <= limit, grad * value, 0.0)
            d_both = tl.reshape(tl.join(d_gate, d_linear), (ROWS, 2 * PAIRS))
            store_tile(d_x, tl.cast(pairs, tl.int64) * (2 * HALF), row, 2 * pair, both_mask, d_both)
