"""Within a chunk, the values written are `inverse @ errors`, where the errors are by its first state.

The walk keeps the state transposed. It is then the left operand of each product, and stays in registers.
"""

import triton
import triton.language as tl

from ...runtime.triton_documents import bounds_of, chunk_in
from ...runtime.triton_launch import kernel
from ...runtime.triton_math import dot, exp
from ...runtime.triton_tiles import own_tiles
from .triton_chunks import (
    BETA,
    DECAY,
    FACTORS,
    K_NORM,
    Q_NORM,
    QUERIES,
    READS,
    WRITES,
    decays_between,
    factor,
    inverse_norms,
    load_columns,
    load_gates,
    load_rows,
    square,
    store_columns,
)


@triton.jit
def _inverse(lower: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Of the identity plus `lower`, by blocks that double. A series in its powers would cancel badly."""
    rows, cols = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    apart, zeros = rows ^ cols, tl.zeros(lower.shape, tl.float32)
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.static_range(1, 7):
        if 2**level < lower.shape[0]:
            blocks, corners = inverse.to(dtype), tl.where(apart >> level == 1, -lower, 0.0).to(dtype)
            inverse = dot(dot(blocks, corners, zeros).to(dtype), blocks, inverse)
    return inverse


@kernel
def prepare_chunks(
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    factors: tl.tensor,
    mixing: tl.tensor,
    inverses: tl.tensor,
    cu_seqlens: tl.tensor,
    tiles: tl.int32,
    length: tl.int64,
    documents: tl.int32,
    scale: tl.float32,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    DIMS: tl.constexpr,
    CHUNK: tl.constexpr,
    DELTA: tl.constexpr,
    NORMALIZES: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = k.dtype.element_ty
    rows, cols = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    first, last, step = own_tiles(tiles, LOOPS)
    for tile in tl.range(first, last, step, num_stages=1):
        chunk, head = tl.cast(tile, tl.int64), tile % HEADS
        start, _begin, end = chunk_in(tile // HEADS, cu_seqlens, documents, length, CHUNK)
        count = tl.cast(tl.minimum(end - start, CHUNK), tl.int32)
        if count > 0:
            queries = load_rows(q + start * Q_STRIDE + head // GROUP * DIM, count, Q_STRIDE, DIM, CHUNK, DIMS)
            keys = load_rows(k + start * K_STRIDE + head // GROUP * DIM, count, K_STRIDE, DIM, CHUNK, DIMS)
            own, tokens = start * HEADS + head, tl.arange(0, CHUNK)
            gates, later = (
                load_gates(g + own, count, HEADS, CHUNK),
                load_gates(g + own + HEADS, count - 1, HEADS, CHUNK),
            )
            strength = tl.load(beta + own + tokens * HEADS, tokens < count, 0.0).to(tl.float32)
            q_norm, k_norm = inverse_norms(queries, NORMALIZES), inverse_norms(keys, NORMALIZES)
            before = exp(tl.cumsum(gates, 0))
            tl.store(factor(factors, chunk, BETA, CHUNK), strength)
            tl.store(factor(factors, chunk, READS, CHUNK), before * k_norm)
            tl.store(factor(factors, chunk, WRITES, CHUNK), exp(tl.cumsum(later, 0, reverse=True)) * k_norm)
            tl.store(factor(factors, chunk, QUERIES, CHUNK), before * q_norm * scale)
            tl.store(
                factor(factors, chunk, DECAY, CHUNK), exp(tl.sum(gates, 0)) + tl.zeros((CHUNK,), tl.float32)
            )
            tl.store(factor(factors, chunk, Q_NORM, CHUNK), q_norm)
            tl.store(factor(factors, chunk, K_NORM, CHUNK), k_norm)
            decays, zeros = decays_between(gates, k) * k_norm[None, :], tl.zeros((CHUNK, CHUNK), tl.float32)
            scores = dot(queries, tl.trans(keys), zeros) * decays * (q_norm * scale)[:, None]
            tl.store(square(mixing, chunk, CHUNK), tl.where(rows >= cols, scores, 0.0).to(dtype))
            if DELTA:
                overlaps = dot(keys, tl.trans(keys), zeros) * decays * (k_norm * strength)[:, None]
                lower = tl.where(rows > cols, overlaps, 0.0)
                if NORMALIZES and dtype == tl.bfloat16:  # Its entries are small, and fp16 has more bits.
                    inverse = _inverse(lower, tl.float16)
                else:
                    inverse = _inverse(lower, dtype)
                tl.store(square(inverses, chunk, CHUNK), inverse.to(dtype))


@kernel
def scan_forward(
    q: tl.tensor,
    k: tl.tensor,
    factors: tl.tensor,
    mixing: tl.tensor,
    inverses: tl.tensor,
    v: tl.tensor,
    skip: tl.tensor,
    initial: tl.tensor,
    result: tl.tensor,
    final: tl.tensor,
    states: tl.tensor,
    written: tl.tensor,
    cu_seqlens: tl.tensor,
    tiles: tl.int32,
    length: tl.int64,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    DIMS: tl.constexpr,
    PART: tl.constexpr,
    CHUNK: tl.constexpr,
    DELTA: tl.constexpr,
    STAGES: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """It makes the `result` and `final` state, or for backward each chunk's first state and values."""
    PARTS: tl.constexpr = (VALUE_DIM + PART - 1) // PART
    dtype: tl.constexpr = k.dtype.element_ty
    first, last, step = own_tiles(tiles, LOOPS)
    for tile in tl.range(first, last, step, num_stages=1):
        head, values = tile // PARTS % HEADS, tile % PARTS * PART + tl.arange(0, PART)[:, None]
        slot, begin, end = bounds_of(tile // (PARTS * HEADS), cu_seqlens, length, CHUNK)
        own_state, dims = tl.cast(tile // PARTS, tl.int64) * (DIM * VALUE_DIM), tl.arange(0, DIMS)[None, :]
        is_state, chunks = (values < VALUE_DIM) & (dims < DIM), tl.cast(tl.cdiv(end - begin, CHUNK), tl.int32)
        state, zeros = tl.zeros((PART, DIMS), tl.float32), tl.zeros((PART, CHUNK), tl.float32)
        if initial is not None:
            state = load_columns(initial + own_state, values, DIM, VALUE_DIM, VALUE_DIM, DIMS).to(tl.float32)
        if skip is not None:
            share = tl.load(skip + head).to(tl.float32)
        for index in tl.range(0, chunks, num_stages=STAGES):
            chunk, start = (slot + index) * HEADS + head, begin + tl.cast(index, tl.int64) * CHUNK
            count, own = tl.cast(tl.minimum(end - start, CHUNK), tl.int32), (start * HEADS + head) * VALUE_DIM
            keys = load_rows(k + start * K_STRIDE + head // GROUP * DIM, count, K_STRIDE, DIM, CHUNK, DIMS)
            given = load_columns(
                v + start * V_STRIDE + head * VALUE_DIM, values, count, V_STRIDE, VALUE_DIM, CHUNK
            )
            rounded, new = state.to(dtype), given.to(tl.float32)
            if DELTA:
                new -= (
                    dot(rounded, tl.trans(keys), zeros)
                    * tl.load(factor(factors, chunk, READS, CHUNK))[None, :]
                )
            new *= tl.load(factor(factors, chunk, BETA, CHUNK))[None, :]
            if DELTA:
                new = dot(new.to(dtype), tl.trans(tl.load(square(inverses, chunk, CHUNK))), zeros)
            state *= tl.load(factors + (chunk * FACTORS + DECAY) * CHUNK)
            state = dot(
                (new * tl.load(factor(factors, chunk, WRITES, CHUNK))[None, :]).to(dtype), keys, state
            )
            if result is None:
                tl.store(states + chunk * (VALUE_DIM * DIM) + (values * DIM + dims), rounded, is_state)
                store_columns(written + own, new, values, count, HEADS * VALUE_DIM, VALUE_DIM)
            else:
                queries = load_rows(
                    q + start * Q_STRIDE + head // GROUP * DIM, count, Q_STRIDE, DIM, CHUNK, DIMS
                )
                output = (
                    dot(rounded, tl.trans(queries), zeros)
                    * tl.load(factor(factors, chunk, QUERIES, CHUNK))[None, :]
                )
                if skip is not None:
                    output += share * given.to(tl.float32)
                output = dot(new.to(dtype), tl.trans(tl.load(square(mixing, chunk, CHUNK))), output)
                store_columns(result + own, output, values, count, HEADS * VALUE_DIM, VALUE_DIM)
        if final is not None:
            store_columns(final + own_state, state, values, DIM, VALUE_DIM, VALUE_DIM)
