"""A program makes COLS outputs of each row, from that many rows of one matrix or of the gate's and up's."""

import triton
import triton.language as tl

from ...runtime.triton_launch import kernel
from ...runtime.triton_math import dot, round_to
from ...runtime.triton_overlap import start_next, wait_for_previous
from ...runtime.triton_tiles import own_tiles
from ..activation.triton_kernels import activate
from ..norm.triton_steps import scaled
from .triton_weights import add_products, factors_of, load_block, load_scales, value_in_lane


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
def _totals(sums: tl.tensor, COLS: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr) -> tl.tensor:
    """With SPLITS, the sum of the blocks in which a split of the weights has met its own of the input."""
    if ROWS == 1:
        result = tl.sum(sums, 1)[:, None]
    elif SPLITS > 1:
        is_own = tl.arange(0, SPLITS * COLS)[:, None] // COLS == tl.arange(0, SPLITS * ROWS)[None, :] // ROWS
        by_split = tl.sum(tl.reshape(tl.where(is_own, sums, 0.0), (SPLITS * COLS, SPLITS, ROWS)), 1)
        result = tl.sum(tl.reshape(by_split, (SPLITS, COLS, ROWS)), 0)
    else:
        result = sums
    return result


@triton.jit
def _own(
    which: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    own = first
    if COUNT > 1:
        own = tl.where(which == 1, second, own)
    if COUNT > 2:
        own = tl.where(which == 2, third, own)
    return own


@triton.jit
def _load_up(
    up: tl.tensor, cols: tl.tensor, exists: tl.tensor, rank: tl.tensor, RANKS: tl.constexpr
) -> tl.tensor:
    ranks = tl.arange(0, RANKS)[None, :]
    return tl.load(up + cols * rank + ranks, exists & (ranks < rank), 0.0)


@triton.jit
def _adapt(up: tl.tensor, narrow: tl.tensor, lines: tl.tensor, rows: tl.tensor, rank: tl.tensor) -> tl.tensor:
    ranks = tl.arange(0, up.shape[1])
    if lines.shape[1] == 1:
        inputs = tl.load(narrow + lines * rank + ranks[None, :], ranks[None, :] < rank, 0.0)
        product = tl.sum(up.to(tl.float32) * inputs, 1)[:, None]
    else:
        inputs = tl.load(
            narrow + lines * rank + ranks[:, None], (ranks[:, None] < rank) & (lines < rows), 0.0
        )
        product = dot(up.to(tl.float32), inputs, tl.zeros((up.shape[0], lines.shape[1]), tl.float32))
    return product


@triton.jit
def _load_rows(
    x: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    wide = tl.arange(0, SPLITS * ROWS)[None, :]
    along = start + wide // ROWS * DEPTH + tl.arange(0, DEPTH)[:, None]
    return tl.load(x + (wide % ROWS * WIDTH + along), (wide % ROWS < rows) & (along < WIDTH), 0.0)


@kernel
def matvec(
    x: tl.tensor,
    norm_weight: tl.tensor,
    residual: tl.tensor,
    like: tl.tensor,
    table: tl.tensor,
    experts: tl.tensor,
    first_result: tl.tensor,
    second_result: tl.tensor,
    third_result: tl.tensor,
    first_weight: tl.tensor,
    second_weight: tl.tensor,
    third_weight: tl.tensor,
    first_bias: tl.tensor,
    second_bias: tl.tensor,
    third_bias: tl.tensor,
    first_narrow: tl.tensor,
    second_narrow: tl.tensor,
    third_narrow: tl.tensor,
    first_up: tl.tensor,
    second_up: tl.tensor,
    third_up: tl.tensor,
    first_scales: tl.tensor,
    second_scales: tl.tensor,
    third_scales: tl.tensor,
    first_scale_table: tl.tensor,
    second_scale_table: tl.tensor,
    third_scale_table: tl.tensor,
    first_groups: tl.tensor,
    second_groups: tl.tensor,
    third_groups: tl.tensor,
    first_offset: tl.tensor,
    second_offset: tl.tensor,
    third_offset: tl.tensor,
    rows: tl.int32,
    tiles: tl.int32,
    eps: tl.float32,
    offset: tl.float32,
    first_scaling: tl.float32,
    second_scaling: tl.float32,
    third_scaling: tl.float32,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    FIRST_RANK: tl.constexpr,
    SECOND_RANK: tl.constexpr,
    THIRD_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
    FUNCTION: tl.constexpr,
    BLOCK: tl.constexpr,
    NESTED: tl.constexpr,
    SHUFFLES: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    ALONE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
    RUN: tl.constexpr,
    PDL: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """FIRST, SECOND and THIRD are the results' widths, and `like` has the operands' dtype.

    Tiles are `[COLS, ROWS]`. With ROWS of 1 each row has its own programs, and SLOTS rows share an input.
    The first weights are then on their way while the kernel before finishes, unless that chooses them.
    """
    SECONDS_TILE: tl.constexpr = (FIRST + COLS - 1) // COLS
    THIRDS_TILE: tl.constexpr = SECONDS_TILE + (SECOND + COLS - 1) // COLS
    COUNT: tl.constexpr = 1 + (SECOND > 0) + (THIRD > 0)
    GATED: tl.constexpr = FUNCTION != ""
    STRIDE: tl.constexpr = SPLITS * DEPTH
    start_next(PDL)
    begin, end, step = own_tiles(tiles, LOOPS)
    for tile in tl.range(begin, end, step, num_stages=1):
        index, line = tile, 0
        if ROWS == 1 and not ALONE:
            index, line = tile // rows, tile % rows
        which = tl.cast(index >= SECONDS_TILE, tl.int32) + tl.cast(index >= THIRDS_TILE, tl.int32)
        index -= _own(which, 0, SECONDS_TILE, THIRDS_TILE, COUNT)
        height = _own(which, FIRST, SECOND, THIRD, COUNT)
        cols, lines = index * COLS + tl.arange(0, COLS)[:, None], line + tl.arange(0, ROWS)[None, :]
        exists, is_output = cols < height, (cols < height) & (lines < rows)
        # So few outputs would be one long chain of products. SPLITS parts of the width go side by side.
        tall = tl.arange(0, SPLITS * COLS)[:, None]
        own_rows, part = tl.cast(index, tl.int64) * COLS + tall % COLS, tall // COLS * DEPTH
        is_inside, top = index * COLS + tall % COLS < height, 0
        if SPLITS == 1:
            part = 0
        if experts is not None:
            expert = tl.load(experts + wait_for_previous(PDL) + line).to(tl.int64)
            is_routed, top = (expert >= 0) & (expert < EXPERTS), expert * EXPERT_ROWS
            own_rows, exists = own_rows + top, cols < tl.where(is_routed, height, 0)
            is_inside = exists

        weight = _own(which, first_weight, second_weight, third_weight, COUNT)
        scales, scale_table, groups, least = x, x, x, x  # Older compilers cannot assign None.
        if first_scales is not None:
            scales = _own(which, first_scales, second_scales, third_scales, COUNT)
        if NESTED:
            scale_table = _own(which, first_scale_table, second_scale_table, third_scale_table, COUNT)
            groups = _own(which, first_groups, second_groups, third_groups, COUNT)
            least = _own(which, first_offset, second_offset, third_offset, COUNT)
        own = value_in_lane(table, SHUFFLES and BLOCK > 0)
        if ROWS == 1 or BLOCK > 0:
            block = load_block(weight, own_rows, is_inside, part, like, WIDTH, DEPTH, BLOCK)
            stored = load_scales(scales, own_rows, is_inside, part, WIDTH, DEPTH, BLOCK)
            if GATED:
                up_block = load_block(second_weight, own_rows, is_inside, part, like, WIDTH, DEPTH, BLOCK)
                up_stored = load_scales(second_scales, own_rows, is_inside, part, WIDTH, DEPTH, BLOCK)
        if first_up is not None:
            rank = _own(which, FIRST_RANK, SECOND_RANK, THIRD_RANK, COUNT)
            adapter = _load_up(_own(which, first_up, second_up, third_up, COUNT), cols, exists, rank, RANKS)
            if GATED:
                ups_adapter = _load_up(second_up, cols, exists, SECOND_RANK, RANKS)
        bias, ups_bias = 0.0, 0.0
        if first_bias is not None:
            biases = _own(which, first_bias, second_bias, third_bias, COUNT)
            bias = round_to(tl.load(biases + top + cols, exists, 0.0), like)
            if GATED:
                ups_bias = round_to(tl.load(second_bias + top + cols, exists, 0.0), like)

        ready = wait_for_previous(PDL)
        row = x + ready + line // SLOTS * WIDTH
        if residual is not None:
            shortcut = tl.load(residual + ready + lines * height + cols, is_output, 0.0).to(tl.float32)

        if ROWS == 1:
            inverse = 1.0
            if norm_weight is not None:
                inverse = _inverse_rms(row, eps, WIDTH, DEPTH)
            sums = tl.zeros((COLS, DEPTH // RUN), tl.float32)
        else:
            sums = tl.zeros((SPLITS * COLS, SPLITS * ROWS), tl.float32)
        up_sums = sums
        for start in tl.range(0, WIDTH, STRIDE, num_stages=STAGES):
            here, after = start + part, start + part + STRIDE
            if ROWS > 1 and BLOCK == 0:  # The compiler loads these ahead.
                inputs = _load_rows(row, start, rows, WIDTH, DEPTH, ROWS, SPLITS).to(like.dtype.element_ty)
                sums = dot(load_block(weight, own_rows, is_inside, here, like, WIDTH, DEPTH, 0), inputs, sums)
                if GATED:
                    of_up = load_block(second_weight, own_rows, is_inside, here, like, WIDTH, DEPTH, 0)
                    up_sums = dot(of_up, inputs, up_sums)
            else:
                now = block
                factors = factors_of(
                    stored, scale_table, groups, least, own_rows, is_inside, here, WIDTH, BLOCK, NESTED
                )
                if GATED:
                    up_now = up_block
                    up_factors = factors_of(
                        up_stored,
                        second_scale_table,
                        second_groups,
                        second_offset,
                        own_rows,
                        is_inside,
                        here,
                        WIDTH,
                        BLOCK,
                        NESTED,
                    )
                if WIDTH > STRIDE:
                    block = load_block(weight, own_rows, is_inside, after, like, WIDTH, DEPTH, BLOCK)
                    stored = load_scales(scales, own_rows, is_inside, after, WIDTH, DEPTH, BLOCK)
                    if GATED:
                        up_block = load_block(
                            second_weight, own_rows, is_inside, after, like, WIDTH, DEPTH, BLOCK
                        )
                        up_stored = load_scales(
                            second_scales, own_rows, is_inside, after, WIDTH, DEPTH, BLOCK
                        )
                if ROWS == 1:
                    places = start + tl.arange(0, DEPTH)[None, :]
                    inputs = _load_input(
                        row, norm_weight, inverse, offset, places, WIDTH, OFFSET, ROUNDS_FIRST
                    )
                    inputs = round_to(inputs, like)
                else:
                    inputs = _load_rows(row, start, rows, WIDTH, DEPTH, ROWS, SPLITS).to(
                        like.dtype.element_ty
                    )
                sums = add_products(sums, now, factors, inputs, table, own, BLOCK, ROWS, SHUFFLES)
                if GATED:
                    up_sums = add_products(
                        up_sums, up_now, up_factors, inputs, table, own, BLOCK, ROWS, SHUFFLES
                    )

        if first_up is not None:
            narrow = _own(which, first_narrow, second_narrow, third_narrow, COUNT) + ready
            scaling = _own(which, first_scaling, second_scaling, third_scaling, COUNT)
            change = _adapt(adapter, narrow, lines, rows, rank) * scaling
            if GATED:
                ups_change = (
                    _adapt(ups_adapter, second_narrow + ready, lines, rows, SECOND_RANK) * second_scaling
                )
        total = round_to(_totals(sums, COLS, ROWS, SPLITS) + bias, like)
        if first_up is not None:
            total += change
        if GATED:
            up = round_to(_totals(up_sums, COLS, ROWS, SPLITS) + ups_bias, like)
            if first_up is not None:
                up += ups_change
            total, _ = activate(round_to(total, first_result), 0.0, FUNCTION, True)
            total = round_to(total, first_result) * round_to(up, first_result)
        if residual is not None:
            total = round_to(total, first_result) + shortcut
        if experts is not None:
            total = tl.where(exists, total, 0.0)
        result = _own(which, first_result, second_result, third_result, COUNT)
        tl.store(result + lines * height + cols, total.to(result.dtype.element_ty), is_output)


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
