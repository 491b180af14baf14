"""A program has up to ROWS query heads of one KV head, and walks through its split COLS tokens at a time."""

import triton
import triton.language as tl

from ...runtime.triton_launch import kernel
from ...runtime.triton_math import dot, round_to
from ...runtime.triton_overlap import start_next, wait_for_previous
from ...runtime.triton_tiles import own_tiles
from ..norm.triton_steps import scaled

LOWEST = tl.constexpr(-1e38)  # The peak of no score. With infinity, its differences would be NaN.


@triton.jit
def _load_rotated(
    heads: tl.tensor,
    exists: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    table: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    like: tl.tensor,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
) -> tl.tensor:
    """`heads` is a column of pointers."""
    dims = tl.arange(0, DIMS)[None, :]
    value = tl.load(heads + dims, exists & (dims < DIM), 0.0).to(tl.float32)
    if weight is not None:
        inverse = tl.where(exists, tl.rsqrt(tl.sum(value * value, 1)[:, None] / DIM + eps), 0.0)
        factor = tl.load(weight + dims, dims < DIM, 0.0).to(tl.float32)
        value = scaled(value * inverse, factor, offset, like, OFFSET, ROUNDS_FIRST)
    if cos is not None:
        turns = dims < ROTARY
        if INTERLEAVED:
            is_first, distance = dims % 2 == 0, 1
        else:
            is_first, distance = dims < ROTARY // 2, ROTARY // 2
        others = tl.where(is_first, dims + distance, dims - distance)
        partner = tl.load(heads + others, exists & turns, 0.0).to(tl.float32)
        if weight is not None:
            factor = tl.load(weight + others, turns, 0.0).to(tl.float32)
            partner = scaled(partner * inverse, factor, offset, like, OFFSET, ROUNDS_FIRST)
        straight = round_to(value * tl.load(cos + table + dims, turns, 0.0).to(tl.float32), like)
        across = round_to(partner * tl.load(sin + table + dims, turns, 0.0).to(tl.float32), like)
        value = tl.where(turns, round_to(straight + tl.where(is_first, -across, across), like), value)
    return value


@kernel
def decode_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    position: tl.tensor,
    real: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    like: tl.tensor,
    parts: tl.tensor,
    peaks: tl.tensor,
    sums: tl.tensor,
    real_stride: tl.int64,
    table_stride: tl.int32,
    capacity: tl.int32,
    window: tl.int32,
    splits: tl.int32,
    tiles: tl.int32,
    scale: tl.float32,
    eps: tl.float32,
    offset: tl.float32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    PDL: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """`like` has the products' dtype. The first split starts from the new token, whose slot none reads."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    BLOCKS: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    start_next(PDL)  # The next weights can load meanwhile.
    wait_for_previous(PDL)
    now = tl.load(position).to(tl.int32)
    oldest = tl.maximum(now - window + 1, 0)
    span = tl.cdiv(tl.cdiv(now - oldest, splits), COLS) * COLS
    dims, value_dims = tl.arange(0, DIMS)[None, :], tl.arange(0, VALUE_DIMS)[None, :]
    first, last, step = own_tiles(tiles, LOOPS)
    for tile in range(first, last, step):
        split, block = tile % splits, tile // splits % BLOCKS
        kv_head = tl.cast(tile // splits // BLOCKS, tl.int64)  # Among those of all rows.
        row, members = kv_head // KV_HEADS, block * ROWS + tl.arange(0, ROWS)[:, None]
        heads, exists, table = kv_head * GROUP + members, members < GROUP, row * table_stride
        own_keys, own_values = keys + kv_head * capacity * DIM, values + kv_head * capacity * VALUE_DIM
        one = tl.zeros((1, 1), tl.int32)
        queries = _load_rotated(
            q + heads * DIM, exists, cos, sin, table, q_weight, eps, offset, q,
            DIM, DIMS, ROTARY, INTERLEAVED, OFFSET, ROUNDS_FIRST,
        )  # fmt: skip
        key = _load_rotated(
            k + kv_head * DIM + one, one == 0, cos, sin, table, k_weight, eps, offset, k,
            DIM, DIMS, ROTARY, INTERLEAVED, OFFSET, ROUNDS_FIRST,
        )  # fmt: skip
        value = tl.load(v + kv_head * VALUE_DIM + value_dims, value_dims < VALUE_DIM, 0.0).to(tl.float32)
        if tile % (splits * BLOCKS) == 0:
            slot = now % capacity
            tl.store(own_keys + slot * DIM + dims, key.to(keys.dtype.element_ty), dims < DIM)
            new_value = value.to(values.dtype.element_ty)
            tl.store(own_values + slot * VALUE_DIM + value_dims, new_value, value_dims < VALUE_DIM)

        queries = round_to(queries, like)
        peak = tl.where(split == 0, tl.sum(queries * round_to(key, like), 1) * scale, LOWEST)
        total = tl.where(split == 0, 1.0, 0.0) + tl.zeros((ROWS,), tl.float32)
        mixed = tl.where(split == 0, round_to(value, like), 0.0) + tl.zeros((ROWS, VALUE_DIMS), tl.float32)
        queries, begin = queries.to(like.dtype.element_ty), oldest + split * span
        end = tl.minimum(begin + span, now)
        for start in range(begin, end, COLS):
            tokens = start + tl.arange(0, COLS)
            sees, slots = tokens < end, (tokens % capacity)[:, None]
            old_keys = tl.load(own_keys + (slots * DIM + dims), sees[:, None] & (dims < DIM), 0.0)
            is_value = sees[:, None] & (value_dims < VALUE_DIM)
            old_values = tl.load(own_values + (slots * VALUE_DIM + value_dims), is_value, 0.0)
            if real is not None:
                sees = tl.load(real + row * real_stride + tokens, sees, 0) != 0
            scores = dot(queries, tl.trans(old_keys.to(queries.dtype)), tl.zeros((ROWS, COLS), tl.float32))
            scores = tl.where(sees[None, :], scores * scale, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            total, peak = tl.fma(total, decay, tl.sum(weights, 1)), higher
            mixed = dot(weights.to(queries.dtype), old_values.to(queries.dtype), mixed * decay[:, None])
        places = heads * splits + split
        tl.store(parts + places * VALUE_DIM + value_dims, mixed, exists & (value_dims < VALUE_DIM))
        tl.store(peaks + places, peak[:, None], exists)
        tl.store(sums + places, total[:, None], exists)


@kernel
def join_splits(
    parts: tl.tensor,
    peaks: tl.tensor,
    sums: tl.tensor,
    result: tl.tensor,
    splits: tl.int32,
    tiles: tl.int32,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    PDL: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    start_next(PDL)
    wait_for_previous(PDL)
    first, last, step = own_tiles(tiles, LOOPS)
    for head in range(first, last, step):
        exists, dims = tl.arange(0, ROWS) < splits, tl.arange(0, COLS)
        places = tl.cast(head, tl.int64) * splits + tl.arange(0, ROWS)
        peak, total = tl.load(peaks + places, exists, LOWEST), tl.load(sums + places, exists, 0.0)
        inside = exists[:, None] & (dims[None, :] < VALUE_DIM)
        mixed = tl.load(parts + places[:, None] * VALUE_DIM + dims[None, :], inside, 0.0)
        weights = tl.exp(peak - tl.max(peak, 0))
        value = tl.sum(mixed * weights[:, None], 0) / tl.sum(total * weights, 0)
        tl.store(
            result + tl.cast(head, tl.int64) * VALUE_DIM + dims,
            value.to(result.dtype.element_ty),
            dims < VALUE_DIM,
        )
