"""The inputs' gradients. Given the states and their gradients, the chunks need nothing of each other.

What is needed transposed goes through memory: some releases of Triton miscompile `dot(trans(dot()))`.
"""

import triton
import triton.language as tl

from ...runtime.triton_documents import chunk_in
from ...runtime.triton_launch import kernel
from ...runtime.triton_math import dot
from ...runtime.triton_tiles import own_tiles
from .triton_chunks import (
    BETA,
    DECAY,
    EPS,
    ERASES,
    FACTORS,
    K_NORM,
    Q_NORM,
    QUERIES,
    READS,
    WRITES,
    decays_between,
    factor,
    load_gates,
    load_rows,
    square,
    store_rows,
)


@triton.jit
def _along(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.sum(left.to(tl.float32) * right.to(tl.float32), 1)


@kernel
def value_gradients(
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    skip: tl.tensor,
    factors: tl.tensor,
    mixing: tl.tensor,
    written: tl.tensor,
    grad: tl.tensor,
    d_errors: tl.tensor,
    d_v: tl.tensor,
    d_skip: tl.tensor,
    d_scores: tl.tensor,
    d_overlaps: tl.tensor,
    sums: tl.tensor,
    cu_seqlens: tl.tensor,
    tiles: tl.int32,
    length: tl.int64,
    documents: tl.int32,
    scale: tl.float32,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    DIMS: tl.constexpr,
    PART: tl.constexpr,
    CHUNK: tl.constexpr,
    DELTA: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """Those of `v` and of the products within a chunk. `sums` gets their parts of `g`'s and beta's."""
    STRIDE: tl.constexpr = HEADS * VALUE_DIM
    rows, cols, tokens = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :], tl.arange(0, CHUNK)
    first, last, step = own_tiles(tiles, LOOPS)
    for tile in tl.range(first, last, step, num_stages=1):
        chunk, head = tl.cast(tile, tl.int64), tile % HEADS
        start, _begin, end = chunk_in(tile // HEADS, cu_seqlens, documents, length, CHUNK)
        count, own = tl.cast(tl.minimum(end - start, CHUNK), tl.int32), start * HEADS + head
        of_skip = tl.zeros((CHUNK,), tl.float32)
        if count > 0:
            zeros, d_strength = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK,), tl.float32)
            d_mixing, d_lower = zeros, tl.zeros((CHUNK, CHUNK), tl.float32)
            for done in tl.range(0, VALUE_DIM, PART, num_stages=1):
                place, left = own * VALUE_DIM + done, VALUE_DIM - done
                d_output = load_rows(grad + place, count, STRIDE, left, CHUNK, PART)
                d_error = load_rows(d_errors + place, count, STRIDE, left, CHUNK, PART)
                new = load_rows(written + place, count, STRIDE, left, CHUNK, PART)
                d_mixing = dot(d_output, tl.trans(new), d_mixing)
                if DELTA:
                    d_lower = dot(d_error, tl.trans(new), d_lower)
                own_v = v + start * V_STRIDE + head * VALUE_DIM + done
                given = load_rows(own_v, count, V_STRIDE, left, CHUNK, PART)
                d_strength += _along(d_error, given)
                d_given = d_error.to(tl.float32) * tl.load(factor(factors, chunk, BETA, CHUNK))[:, None]
                if skip is not None:
                    d_given += tl.load(skip + head).to(tl.float32) * d_output.to(tl.float32)
                    of_skip += _along(d_output, given)
                store_rows(d_v + place, d_given, count, STRIDE, left)
            strength = tl.load(factor(factors, chunk, BETA, CHUNK))
            k_norm, q_norm = (
                tl.load(factor(factors, chunk, K_NORM, CHUNK)),
                tl.load(factor(factors, chunk, Q_NORM, CHUNK)),
            )
            decays = decays_between(load_gates(g + own, count, HEADS, CHUNK), k) * k_norm[None, :]
            if DELTA:
                d_lower = tl.where(rows > cols, d_lower * decays * -k_norm[:, None], 0.0)
            scaled = tl.where(rows >= cols, d_mixing * decays * (q_norm * scale)[:, None], 0.0)
            tl.store(square(d_scores, chunk, CHUNK), scaled.to(k.dtype.element_ty))
            flows = d_mixing * tl.load(square(mixing, chunk, CHUNK)).to(tl.float32)
            if DELTA:
                keys = load_rows(
                    k + start * K_STRIDE + head // GROUP * DIM, count, K_STRIDE, DIM, CHUNK, DIMS
                )
                tl.store(
                    square(d_overlaps, chunk, CHUNK), (d_lower * strength[:, None]).to(k.dtype.element_ty)
                )
                terms = d_lower * dot(keys, tl.trans(keys), zeros)
                d_strength, flows = d_strength + tl.sum(terms, 1), tl.fma(terms, strength[:, None], flows)
            flows = tl.where(rows > cols, flows, 0.0)
            if (
                k.dtype.element_ty == tl.float32
            ):  # With no difference, which would cancel. It is the next token's.
                passing = tl.sum(tl.where(rows > cols, tl.cumsum(flows, 1), 0.0), 0)
                tl.store(sums + chunk * (2 * CHUNK) + (tokens + 1) % CHUNK, passing)
            else:
                passing = tl.cumsum(tl.sum(flows, 1) - tl.sum(flows, 0), 0, reverse=True)
                tl.store(sums + chunk * (2 * CHUNK) + tokens, passing)
            tl.store(sums + chunk * (2 * CHUNK) + CHUNK + tokens, d_strength)
        if skip is not None:
            tl.store(d_skip + chunk, tl.sum(of_skip, 0))


@triton.jit
def _times_state(
    x: tl.tensor,
    state: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PART: tl.constexpr,
    KEYS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """`x` and `state` are tiles with all of a head's values, or else pointers."""
    total = tl.zeros((CHUNK, KEYS), tl.float32)
    if VALUE_DIM <= PART:
        total = dot(x, state, total)
    else:
        for done in tl.range(0, VALUE_DIM, PART, num_stages=1):
            part = load_rows(state + done * DIM, VALUE_DIM - done, DIM, dims, PART, KEYS)
            total = dot(load_rows(x + done, count, STRIDE, VALUE_DIM - done, CHUNK, PART), part, total)
    return total


@kernel
def key_gradients(
    q: tl.tensor,
    k: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    written: tl.tensor,
    grad: tl.tensor,
    d_states: tl.tensor,
    d_errors: tl.tensor,
    d_scores: tl.tensor,
    d_overlaps: tl.tensor,
    sums: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_g: tl.tensor,
    d_beta: tl.tensor,
    cu_seqlens: tl.tensor,
    tiles: tl.int32,
    length: tl.int64,
    documents: tl.int32,
    scale: tl.float32,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    DIMS: tl.constexpr,
    PART: tl.constexpr,
    KEYS: tl.constexpr,
    CHUNK: tl.constexpr,
    DELTA: tl.constexpr,
    STAGES: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """Those of `q` and `k` take their norms as fixed. A gate's is all that flows past it to later tokens."""
    STRIDE: tl.constexpr = HEADS * VALUE_DIM
    first, last, step = own_tiles(tiles, LOOPS)
    for tile in tl.range(first, last, step, num_stages=1):
        chunk, head, tokens = tl.cast(tile, tl.int64), tile % HEADS, tl.arange(0, CHUNK)
        start, _begin, end = chunk_in(tile // HEADS, cu_seqlens, documents, length, CHUNK)
        count, own = tl.cast(tl.minimum(end - start, CHUNK), tl.int32), start * HEADS + head
        if count > 0:
            arriving = tl.zeros((CHUNK,), tl.float32)
            to_last, read = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
            own_q, own_k = start * Q_STRIDE + head // GROUP * DIM, start * K_STRIDE + head // GROUP * DIM
            new, d_error, d_output = (
                written + own * VALUE_DIM,
                d_errors + own * VALUE_DIM,
                grad + own * VALUE_DIM,
            )
            if VALUE_DIM <= PART:
                new = load_rows(new, count, STRIDE, VALUE_DIM, CHUNK, PART)
                d_error = load_rows(d_error, count, STRIDE, VALUE_DIM, CHUNK, PART)
                d_output = load_rows(d_output, count, STRIDE, VALUE_DIM, CHUNK, PART)
            scores, of_all = tl.load(square(d_scores, chunk, CHUNK)), tl.zeros((PART,), tl.float32)
            writes = tl.load(factor(factors, chunk, WRITES, CHUNK))[:, None]
            asks = tl.load(factor(factors, chunk, QUERIES, CHUNK))[:, None]
            if DELTA:
                overlaps = tl.load(square(d_overlaps, chunk, CHUNK))
                overlaps = (overlaps.to(tl.float32) + tl.trans(overlaps).to(tl.float32)).to(overlaps.dtype)
                erases = tl.load(factor(factors, chunk, ERASES, CHUNK))[:, None]
            for dim in tl.range(0, DIM, KEYS, num_stages=STAGES):
                corner, dims = chunk * (VALUE_DIM * DIM) + dim, DIM - dim
                state, d_state = states + corner, d_states + corner
                if VALUE_DIM <= PART:
                    state = load_rows(state, VALUE_DIM, DIM, dims, PART, KEYS)
                    d_state = load_rows(d_state, VALUE_DIM, DIM, dims, PART, KEYS)
                    of_all += _along(state, d_state)
                else:
                    for done in tl.range(0, VALUE_DIM, PART, num_stages=1):
                        part = load_rows(state + done * DIM, VALUE_DIM - done, DIM, dims, PART, KEYS)
                        d_part = load_rows(d_state + done * DIM, VALUE_DIM - done, DIM, dims, PART, KEYS)
                        of_all += _along(part, d_part)
                keys = load_rows(k + own_k + dim, count, K_STRIDE, dims, CHUNK, KEYS)
                queries = load_rows(q + own_q + dim, count, Q_STRIDE, dims, CHUNK, KEYS)
                d_queries = _times_state(
                    d_output, state, count, dims, STRIDE, DIM, VALUE_DIM, PART, KEYS, CHUNK
                )
                d_queries *= asks
                arriving += _along(d_queries, queries)
                store_rows(d_q + own * DIM + dim, dot(scores, keys, d_queries), count, HEADS * DIM, dims)
                d_keys = _times_state(new, d_state, count, dims, STRIDE, DIM, VALUE_DIM, PART, KEYS, CHUNK)
                d_keys *= writes
                to_last += _along(d_keys, keys)
                if DELTA:
                    of_reads = _times_state(
                        d_error, state, count, dims, STRIDE, DIM, VALUE_DIM, PART, KEYS, CHUNK
                    )
                    read += _along(of_reads, keys)
                    d_keys = dot(overlaps, keys, tl.fma(of_reads, erases, d_keys))
                store_rows(
                    d_k + own * DIM + dim, dot(tl.trans(scores), queries, d_keys), count, HEADS * DIM, dims
                )
            read *= -tl.load(factor(factors, chunk, READS, CHUNK))
            arriving += read * tl.load(factor(factors, chunk, BETA, CHUNK))
            own_sums = sums + chunk * (2 * CHUNK) + tokens
            passing = tl.where(tokens[:, None] >= tokens[None, :], arriving[:, None], to_last[:, None])
            d_gates = tl.sum(tl.where(tokens[:, None] < count, passing, 0.0), 0) + tl.load(own_sums)
            d_gates += tl.sum(of_all, 0) * tl.load(factors + (chunk * FACTORS + DECAY) * CHUNK)
            d_strength = tl.load(own_sums + CHUNK) + read
            tl.store(d_g + own + tokens * HEADS, d_gates.to(d_g.dtype.element_ty), tokens < count)
            tl.store(d_beta + own + tokens * HEADS, d_strength.to(d_beta.dtype.element_ty), tokens < count)


@kernel
def join_heads(
    x: tl.tensor,
    parts: tl.tensor,
    result: tl.tensor,
    tiles: tl.int32,
    tokens: tl.int64,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    STRIDE: tl.constexpr,
    NORMALIZES: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """The gradient of `q` or `k`: the sum over a group of the values' heads, taken back through the norm."""
    first, last, step = own_tiles(tiles, LOOPS)
    for tile in tl.range(first, last, step, num_stages=1):
        start, head = tl.cast(tile // HEADS, tl.int64) * ROWS, tile % HEADS
        count, own = tl.cast(tl.minimum(tokens - start, ROWS), tl.int32), (start * HEADS + head) * DIM
        total = tl.zeros((ROWS, COLS), tl.float32)
        for member in range(GROUP):
            total += load_rows(
                parts + own * GROUP + member * DIM, count, HEADS * GROUP * DIM, DIM, ROWS, COLS
            )
        if NORMALIZES:
            given = load_rows(x + start * STRIDE + head * DIM, count, STRIDE, DIM, ROWS, COLS).to(tl.float32)
            total -= given * (_along(total, given) / (_along(given, given) + EPS))[:, None]
        store_rows(result + own, total, count, HEADS * DIM, DIM)
