"""A program makes COLS outputs of each row, from that many rows of one matrix or of the gate's and up's."""

import triton
import triton.language as tl

from ...runtime.triton_launch import kernel
from ...runtime.triton_math import dot, round_to
from ...runtime.triton_overlap import start_next, wait_for_previous
from ...runtime.triton_tiles import own_tiles
from ..activation.triton_kernels import activate
from ..norm.triton_steps import scaled


@triton.jit
def _load_row(x: tl.tensor, places: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(x + places, places < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _inverse_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    squares = tl.zeros((1, DEPTH), tl.float32)
    for start in tl.static_range(0, WIDTH, DEPTH):
        value = _load_row(x, start + tl.arange(0, DEPTH)[None, :], WIDTH)
        squares = tl.fma(value, value, squares)
    return tl.rsqrt(tl.sum(squares, 1)[:, None] / WIDTH + eps)


@triton.jit
def _load_input(
    x: tl.tensor,
    weight: tl.tensor,
    inverse: tl.tensor,
    offset: tl.tensor,
    places: tl.tensor,
    WIDTH: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
) -> tl.tensor:
    value = _load_row(x, places, WIDTH)
    if weight is not None:
        value = scaled(value * inverse, _load_row(weight, places, WIDTH), offset, x, OFFSET, ROUNDS_FIRST)
    return value


@triton.jit
def _load_weights(
    rows: tl.tensor, exists: tl.tensor, places: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Each is read once, and should not push the activations out of the cache."""
    weights = tl.load(rows + places, exists & (places < WIDTH), 0.0, eviction_policy="evict_first")
    return weights.to(x.dtype.element_ty)


@triton.jit
def _diagonal(sums: tl.tensor, COLS: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr) -> tl.tensor:
    """The sum of the blocks in which a split of the weights has met its own split of the input."""
    if SPLITS > 1:
        is_own = tl.arange(0, SPLITS * COLS)[:, None] // COLS == tl.arange(0, SPLITS * ROWS)[None, :] // ROWS
        by_split = tl.sum(tl.reshape(tl.where(is_own, sums, 0.0), (SPLITS * COLS, SPLITS, ROWS)), 1)
        result = tl.sum(tl.reshape(by_split, (SPLITS, COLS, ROWS)), 0)
    else:
        result = sums
    return result


@kernel
def matvec(
    x: tl.tensor,
    norm_weight: tl.tensor,
    residual: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    first_bias: tl.tensor,
    second_bias: tl.tensor,
    third_bias: tl.tensor,
    first_result: tl.tensor,
    second_result: tl.tensor,
    third_result: tl.tensor,
    rows: tl.int32,
    tiles: tl.int32,
    eps: tl.float32,
    offset: tl.float32,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
    FUNCTION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """FIRST, SECOND and THIRD are the results' widths. Tiles are `[COLS, ROWS]`.

    For one row, the first weights are on their way while the kernel before finishes.
    """
    SECONDS_TILE: tl.constexpr = (FIRST + COLS - 1) // COLS
    THIRDS_TILE: tl.constexpr = SECONDS_TILE + (SECOND + COLS - 1) // COLS
    LAST: tl.constexpr = (WIDTH - 1) // DEPTH * DEPTH
    GATED: tl.constexpr = FUNCTION != ""
    start_next(PDL)
    begin, end, step = own_tiles(tiles, LOOPS)
    for tile in tl.range(begin, end, step, num_stages=1):
        weight, result, index, height = first, first_result, tile, tl.cast(FIRST, tl.int32)
        if SECOND > 0:
            is_second = tile >= SECONDS_TILE
            weight, result = tl.where(is_second, second, weight), tl.where(is_second, second_result, result)
            index, height = (
                tl.where(is_second, tile - SECONDS_TILE, index),
                tl.where(is_second, SECOND, height),
            )
        if THIRD > 0:
            is_third = tile >= THIRDS_TILE
            weight, result = tl.where(is_third, third, weight), tl.where(is_third, third_result, result)
            index, height = tl.where(is_third, tile - THIRDS_TILE, index), tl.where(is_third, THIRD, height)
        cols = index * COLS + tl.arange(0, COLS)[:, None]
        exists, depths = cols < height, tl.arange(0, DEPTH)[None, :]
        starts = tl.cast(index, tl.int64) * (COLS * WIDTH) + tl.arange(0, COLS)[:, None] * WIDTH
        lines = tl.arange(0, ROWS)[None, :]
        places, is_output = lines * height + cols, exists & (lines < rows)

        if ROWS == 1:
            block = _load_weights(weight + starts, exists, depths, x, WIDTH)
            if GATED:
                up_block = _load_weights(second + starts, exists, depths, x, WIDTH)
        ready = wait_for_previous(PDL)
        row = x + ready
        if residual is not None:
            shortcut = tl.load(residual + ready + places, is_output, 0.0).to(tl.float32)

        if ROWS == 1:
            inverse = 1.0
            if norm_weight is not None:
                inverse = _inverse_rms(row, eps, WIDTH, DEPTH)
            sums, up_sums = tl.zeros((COLS, DEPTH), tl.float32), tl.zeros((COLS, DEPTH), tl.float32)
            for start in range(0, LAST, DEPTH):
                following = _load_weights(weight + starts, exists, start + DEPTH + depths, x, WIDTH)
                if GATED:
                    up_following = _load_weights(second + starts, exists, start + DEPTH + depths, x, WIDTH)
                value = _load_input(
                    row, norm_weight, inverse, offset, start + depths, WIDTH, OFFSET, ROUNDS_FIRST
                )
                sums, block = tl.fma(block.to(tl.float32), value, sums), following
                if GATED:
                    up_sums, up_block = tl.fma(up_block.to(tl.float32), value, up_sums), up_following
            value = _load_input(row, norm_weight, inverse, offset, LAST + depths, WIDTH, OFFSET, ROUNDS_FIRST)
            total = tl.sum(tl.fma(block.to(tl.float32), value, sums), 1)[:, None]
            if GATED:
                up = tl.sum(tl.fma(up_block.to(tl.float32), value, up_sums), 1)[:, None]
        else:
            # So few outputs would be one long chain of products. SPLITS parts of the width go side by side.
            tall, wide = tl.arange(0, SPLITS * COLS)[:, None], tl.arange(0, SPLITS * ROWS)[None, :]
            own_rows = tl.cast(index, tl.int64) * (COLS * WIDTH) + tall % COLS * WIDTH
            is_inside, across = index * COLS + tall % COLS < height, tall // COLS * DEPTH + depths
            sums = tl.zeros((SPLITS * COLS, SPLITS * ROWS), tl.float32)
            up_sums = tl.zeros((SPLITS * COLS, SPLITS * ROWS), tl.float32)
            for start in tl.range(0, WIDTH, SPLITS * DEPTH, num_stages=STAGES):
                along = start + wide // ROWS * DEPTH + tl.arange(0, DEPTH)[:, None]
                inputs = tl.load(
                    row + (wide % ROWS * WIDTH + along), (wide % ROWS < rows) & (along < WIDTH), 0.0
                )
                sums = dot(
                    _load_weights(weight + own_rows, is_inside, start + across, x, WIDTH), inputs, sums
                )
                if GATED:
                    of_up = _load_weights(second + own_rows, is_inside, start + across, x, WIDTH)
                    up_sums = dot(of_up, inputs, up_sums)
            total = _diagonal(sums, COLS, ROWS, SPLITS)
            if GATED:
                up = _diagonal(up_sums, COLS, ROWS, SPLITS)

        if first_bias is not None:
            bias = first_bias
            if SECOND > 0:
                bias = tl.where(is_second, second_bias, bias)
            if THIRD > 0:
                bias = tl.where(is_third, third_bias, bias)
            total += tl.load(bias + cols, exists, 0.0).to(tl.float32)
            if GATED:
                up += tl.load(second_bias + cols, exists, 0.0).to(tl.float32)
        if GATED:
            total, _ = activate(round_to(total, x), 0.0, FUNCTION, True)
            total = round_to(total, x) * round_to(up, x)
        if residual is not None:
            total = round_to(total, x) + shortcut
        tl.store(result + places, total.to(x.dtype.element_ty), is_output)


@kernel
def normalize_rows(
    x: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    rows: tl.int32,
    eps: tl.float32,
    offset: tl.float32,
    WIDTH: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
    COLS: tl.constexpr,
    PDL: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    start_next(PDL)
    x += wait_for_previous(PDL)
    begin, end, step = own_tiles(rows, LOOPS)
    for row in range(begin, end, step):
        inverse = _inverse_rms(x + row * WIDTH, eps, WIDTH, COLS)
        for start in range(0, WIDTH, COLS):
            places = start + tl.arange(0, COLS)[None, :]
            value = _load_input(x + row * WIDTH, weight, inverse, offset, places, WIDTH, OFFSET, ROUNDS_FIRST)
            tl.store(result + row * WIDTH + places, value.to(x.dtype.element_ty), places < WIDTH)
