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
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _normed(  # type: ignore[no-untyped-def]
    value: tl.tensor,
    partner: tl.tensor,
    weight: tl.tensor,
    partners_weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    like: tl.tensor,
    DIM: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
):
    inverse = tl.rsqrt(tl.sum(value * value, 1)[:, None] / DIM + eps)
    value = scaled(value * inverse, weight, offset, like, OFFSET, ROUNDS_FIRST)
    return value, scaled(partner * inverse, partners_weight, offset, like, OFFSET, ROUNDS_FIRST)


@triton.jit
def _rotated(
    value: tl.tensor, partner: tl.tensor, cos: tl.tensor, sin: tl.tensor, like: tl.tensor
) -> tl.tensor:
    return round_to(round_to(value * cos, like) + round_to(partner * sin, like), like)


@triton.jit
def _load_cached(
    cache: tl.tensor,
    tokens: tl.tensor,
    end: tl.tensor,
    capacity: tl.tensor,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tensor:
    dims = tl.arange(0, DIMS)[None, :]
    return tl.load(
        cache + ((tokens % capacity)[:, None] * DIM + dims), (tokens < end)[:, None] & (dims < DIM), 0.0
    )


@triton.jit
def _load_seen(real: tl.tensor, row: tl.tensor, tokens: tl.tensor, end: tl.tensor) -> tl.tensor:
    sees = tokens < end
    if real is not None:
        sees = tl.load(real + row + tokens, sees, 0) != 0
    return sees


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
    start_next(PDL)
    now = tl.load(position).to(tl.int32)
    oldest = tl.maximum(now - window + 1, 0)
    span = tl.cdiv(now - oldest, splits)
    dims, value_dims = tl.arange(0, DIMS)[None, :], tl.arange(0, VALUE_DIMS)[None, :]
    if INTERLEAVED:
        is_first, distance = dims % 2 == 0, 1
    else:
        is_first, distance = dims < ROTARY // 2, ROTARY // 2
    others, turns = tl.where(is_first, dims + distance, dims - distance), dims < ROTARY
    first, last, step = own_tiles(tiles, LOOPS)
    for tile in tl.range(first, last, step, num_stages=1):
        split, block = tile % splits, tile // splits % BLOCKS
        kv_head = tl.cast(tile // splits // BLOCKS, tl.int64)  # Among those of all rows.
        row, members = kv_head // KV_HEADS, block * ROWS + tl.arange(0, ROWS)[:, None]
        heads, exists = kv_head * GROUP + members, members < GROUP
        own_keys, own_values = keys + kv_head * capacity * DIM, values + kv_head * capacity * VALUE_DIM
        begin = oldest + split * span
        end, tokens = tl.minimum(begin + span, now), begin + tl.arange(0, COLS)
        old_keys = _load_cached(own_keys, tokens, end, capacity, DIM, DIMS)
        old_values = _load_cached(own_values, tokens, end, capacity, VALUE_DIM, VALUE_DIMS)
        sees = _load_seen(real, row * real_stride, tokens, end)
        if q_weight is not None:
            of_q, of_qs_partner = _load(q_weight + dims, dims < DIM), _load(q_weight + others, turns)
            of_k, of_ks_partner = _load(k_weight + dims, dims < DIM), _load(k_weight + others, turns)

        # All loads come before any sum, so that their latencies overlap.
        ready = wait_for_previous(PDL)
        own_q, own_k = q + ready + heads * DIM, k + ready + kv_head * DIM
        queries, key = _load(own_q + dims, exists & (dims < DIM)), _load(own_k + dims, dims < DIM)
        qs_partner, ks_partner = _load(own_q + others, exists & turns), _load(own_k + others, turns)
        value = _load(v + ready + kv_head * VALUE_DIM + value_dims, value_dims < VALUE_DIM)
        if cos is not None:
            table = ready + row * table_stride + dims
            cosines, sines = _load(cos + table, turns), _load(sin + table, turns)
        if q_weight is not None:
            queries, qs_partner = _normed(
                queries, qs_partner, of_q, of_qs_partner, eps, offset, q, DIM, OFFSET, ROUNDS_FIRST
            )
            key, ks_partner = _normed(
                key, ks_partner, of_k, of_ks_partner, eps, offset, k, DIM, OFFSET, ROUNDS_FIRST
            )
        if cos is not None:
            sines = tl.where(is_first, -sines, sines)
            queries = tl.where(turns, _rotated(queries, qs_partner, cosines, sines, q), queries)
            key = tl.where(turns, _rotated(key, ks_partner, cosines, sines, k), key)
        if tile % (splits * BLOCKS) == 0:
            slot = now % capacity
            tl.store(own_keys + slot * DIM + dims, key.to(keys.dtype.element_ty), dims < DIM)
            new_value = value.to(values.dtype.element_ty)
            tl.store(own_values + slot * VALUE_DIM + value_dims, new_value, value_dims < VALUE_DIM)

        queries = round_to(queries, like)
        peak = tl.where(split == 0, tl.sum(queries * round_to(key, like), 1) * scale, LOWEST)
        total = tl.where(split == 0, 1.0, 0.0) + tl.zeros((ROWS,), tl.float32)
        mixed = tl.where(split == 0, round_to(value, like), 0.0) + tl.zeros((ROWS, VALUE_DIMS), tl.float32)
        queries = queries.to(like.dtype.element_ty)
        for _ in tl.range(begin, end, COLS, num_stages=1):
            scores = dot(queries, tl.trans(old_keys.to(queries.dtype)), tl.zeros((ROWS, COLS), tl.float32))
            tokens += COLS
            old_keys = _load_cached(own_keys, tokens, end, capacity, DIM, DIMS)
            following = _load_cached(own_values, tokens, end, capacity, VALUE_DIM, VALUE_DIMS)
            scores = tl.where(sees[None, :], scores * scale, float("-inf"))
            sees = _load_seen(real, row * real_stride, tokens, end)
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            total, peak = tl.fma(total, decay, tl.sum(weights, 1)), higher
            mixed = dot(weights.to(queries.dtype), old_values.to(queries.dtype), mixed * decay[:, None])
            old_values = following
        places = heads * splits + split
        tl.store(parts + places * VALUE_DIM + value_dims, mixed, exists & (value_dims < VALUE_DIM))
        tl.store(peaks + places, peak[:, None], exists)
        tl.store(sums + places, total[:, None], exists)


@kernel
def join_splits(
    parts: tl.tensor,
    peaks: tl.tensor,
    sums: tl.tensor,
    sinks: tl.tensor,
    result: tl.tensor,
    splits: tl.int32,
    tiles: tl.int32,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    PDL: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    start_next(PDL)
    ready = wait_for_previous(PDL)
    first, last, step = own_tiles(tiles, LOOPS)
    for head in range(first, last, step):
        exists, dims = tl.arange(0, ROWS) < splits, tl.arange(0, COLS)
        places = ready + tl.cast(head, tl.int64) * splits + tl.arange(0, ROWS)
        peak, total = tl.load(peaks + places, exists, LOWEST), tl.load(sums + places, exists, 0.0)
        inside = exists[:, None] & (dims[None, :] < VALUE_DIM)
        mixed = tl.load(parts + places[:, None] * VALUE_DIM + dims[None, :], inside, 0.0)
        highest, rest = tl.max(peak, 0), 0.0
        if sinks is not None:
            sink = tl.load(sinks + ready + head % HEADS).to(tl.float32)
            highest = tl.maximum(highest, sink)
            rest = tl.exp(sink - highest)
        weights = tl.exp(peak - highest)
        value = tl.sum(mixed * weights[:, None], 0) / (tl.sum(total * weights, 0) + rest)
        tl.store(
            result + tl.cast(head, tl.int64) * VALUE_DIM + dims,
            value.to(result.dtype.element_ty),
            dims < VALUE_DIM,
        )
