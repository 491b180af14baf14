"""A program walks through a document's chunks, with the state of a part of one head's values.

The state is transposed. It is then the left operand of each product, and stays in registers.
"""

import triton
import triton.language as tl

from ...runtime.triton_documents import bounds_of
from ...runtime.triton_launch import kernel
from ...runtime.triton_math import dot
from ...runtime.triton_tiles import own_tiles
from .triton_chunks import (
    BETA,
    DECAY,
    ERASES,
    FACTORS,
    QUERIES,
    READS,
    WRITES,
    factor,
    load_columns,
    load_rows,
    square,
    store_columns,
    store_rows,
)


@triton.jit
def _across(
    factors: tl.tensor, chunk: tl.tensor, WHICH: tl.constexpr, like: tl.tensor, STAGES: tl.constexpr
) -> tl.tensor:
    """A factor for each column. Triton prefetches two rows in one instruction, and a single row in eight."""
    CHUNK: tl.constexpr = like.shape[1]
    pointers = factor(factors, chunk, WHICH, CHUNK)[None, :]
    if STAGES > 1:
        copies = tl.load(tl.broadcast_to(pointers, (2, CHUNK)))
        found = tl.reshape(tl.broadcast_to(copies[None, :, :], (like.shape[0] // 2, 2, CHUNK)), like.shape)
    else:
        found = tl.load(pointers)
    return found


@kernel
def walk_documents(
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
    grad: tl.tensor,
    final_grad: tl.tensor,
    d_errors: tl.tensor,
    d_initial: tl.tensor,
    d_states: tl.tensor,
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
    STAGES: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """Without `grad` it makes the `result` and `final` state.

    With it, half of the programs make each chunk's first state, and the values written as their `result`.
    The others walk back, for the gradient of its last state. One walk alone leaves most of a chip idle.
    """
    PARTS: tl.constexpr = (VALUE_DIM + PART - 1) // PART
    STRIDE: tl.constexpr = HEADS * VALUE_DIM
    dtype: tl.constexpr = k.dtype.element_ty
    first, last, step = own_tiles(tiles, LOOPS)
    for tile in tl.range(first, last, step, num_stages=1):
        if grad is None:
            walk, is_forward = tile, True
        else:
            walk, is_forward = tile // 2, tile % 2 == 0
        head, part = walk // PARTS % HEADS, walk % PARTS * PART
        slot, begin, end = bounds_of(walk // (PARTS * HEADS), cu_seqlens, length, CHUNK)
        chunks = tl.cast(tl.cdiv(end - begin, CHUNK), tl.int32)
        tail = tl.cast(end - begin - tl.cast(chunks - 1, tl.int64) * CHUNK, tl.int32)
        own_state = tl.cast(walk // PARTS, tl.int64) * (DIM * VALUE_DIM)
        own_q, own_k, own = q + head // GROUP * DIM, k + head // GROUP * DIM, head * VALUE_DIM
        values, zeros = part + tl.arange(0, PART), tl.zeros((PART, CHUNK), tl.float32)
        state = tl.zeros((PART, DIMS), tl.float32)
        if is_forward:
            if initial is not None:
                state = load_columns(initial + own_state, values, DIM, VALUE_DIM, VALUE_DIM, DIMS).to(
                    tl.float32
                )
            tokens = tl.arange(0, CHUNK)
            identity = tl.where(tokens[:, None] == tokens[None, :], 1.0, 0.0).to(dtype)
            if skip is not None:
                share = tl.load(skip + head).to(tl.float32)
            for index in tl.range(0, chunks, num_stages=STAGES):
                chunk, start = (slot + index) * HEADS + head, begin + tl.cast(index, tl.int64) * CHUNK
                count = tl.where(index == chunks - 1, tail, CHUNK)
                keys = load_rows(own_k + start * K_STRIDE, count, K_STRIDE, DIM, CHUNK, DIMS)
                given = load_columns(v + start * V_STRIDE + own, values, count, V_STRIDE, VALUE_DIM, CHUNK)
                rounded, new = state.to(dtype), zeros
                if inverses is not None:
                    new = dot(rounded, tl.trans(keys), zeros) * -_across(factors, chunk, READS, zeros, STAGES)
                if STAGES > 1:  # Triton prefetches half precision only for a product.
                    new = dot(given, identity, new)
                else:
                    new += given.to(tl.float32)
                new *= _across(factors, chunk, BETA, zeros, STAGES)
                if inverses is not None:
                    new = dot(new.to(dtype), tl.trans(tl.load(square(inverses, chunk, CHUNK))), zeros)
                if grad is None:
                    queries = load_rows(own_q + start * Q_STRIDE, count, Q_STRIDE, DIM, CHUNK, DIMS)
                    output = dot(rounded, tl.trans(queries), zeros) * _across(
                        factors, chunk, QUERIES, zeros, STAGES
                    )
                    if skip is not None:
                        output = tl.fma(given.to(tl.float32), share, output)
                    output = dot(new.to(dtype), tl.trans(tl.load(square(mixing, chunk, CHUNK))), output)
                else:
                    store_rows(states + (chunk * VALUE_DIM + part) * DIM, rounded, VALUE_DIM - part, DIM, DIM)
                    output = new
                state *= tl.load(factors + (chunk * FACTORS + DECAY) * CHUNK)
                state = dot((new * _across(factors, chunk, WRITES, zeros, STAGES)).to(dtype), keys, state)
                store_columns(result + start * STRIDE + own, output, values, count, STRIDE, VALUE_DIM)
            if final is not None:
                store_columns(final + own_state, state, values, DIM, VALUE_DIM, VALUE_DIM)
        elif grad is not None:
            if final_grad is not None:
                state = load_columns(final_grad + own_state, values, DIM, VALUE_DIM, VALUE_DIM, DIMS).to(
                    tl.float32
                )
            for done in tl.range(0, chunks, num_stages=STAGES):
                back = tl.cast(chunks - 1 - done, tl.int64)
                chunk, start = (slot + back) * HEADS + head, begin + back * CHUNK
                count = tl.where(done == 0, tail, CHUNK)
                keys = load_rows(own_k + start * K_STRIDE, count, K_STRIDE, DIM, CHUNK, DIMS)
                queries = load_rows(own_q + start * Q_STRIDE, count, Q_STRIDE, DIM, CHUNK, DIMS)
                d_output = load_columns(grad + start * STRIDE + own, values, count, STRIDE, VALUE_DIM, CHUNK)
                rounded = state.to(dtype)
                d_new = dot(rounded, tl.trans(keys), zeros) * _across(factors, chunk, WRITES, zeros, STAGES)
                d_new = dot(d_output, tl.load(square(mixing, chunk, CHUNK)), d_new)
                if inverses is not None:
                    d_new = dot(d_new.to(dtype), tl.load(square(inverses, chunk, CHUNK)), zeros)
                    erased = (d_new * _across(factors, chunk, ERASES, zeros, STAGES)).to(dtype)
                store_rows(d_states + (chunk * VALUE_DIM + part) * DIM, rounded, VALUE_DIM - part, DIM, DIM)
                store_columns(d_errors + start * STRIDE + own, d_new, values, count, STRIDE, VALUE_DIM)
                state *= tl.load(factors + (chunk * FACTORS + DECAY) * CHUNK)
                weighed = d_output.to(tl.float32) * _across(factors, chunk, QUERIES, zeros, STAGES)
                state = dot(weighed.to(dtype), queries, state)
                if inverses is not None:
                    state = dot(erased, keys, state)
            if d_initial is not None:
                store_columns(d_initial + own_state, state, values, DIM, VALUE_DIM, VALUE_DIM)
