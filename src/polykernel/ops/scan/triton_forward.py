"""Within a chunk, the values written are `inverse @ errors`, where the errors are by its first state."""

import triton
import triton.language as tl

from ...runtime.triton_documents import chunk_in
from ...runtime.triton_launch import kernel
from ...runtime.triton_math import dot, exp
from ...runtime.triton_tiles import own_tiles
from .triton_chunks import (
    BETA,
    DECAY,
    EPS,
    ERASES,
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
)


@triton.jit
def _inverse(lower: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Of the identity plus `lower`, by blocks that double. A series in its powers would cancel badly."""
    rows, cols = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    zeros = tl.zeros(lower.shape, tl.float32)
    inverse = tl.where(rows == cols, 1.0, tl.where(rows ^ 1 == cols, -lower, 0.0))
    minus = (-lower).to(dtype)
    for level in tl.static_range(1, 7):
        if 2**level < lower.shape[0]:
            blocks, corners = (
                inverse.to(dtype),
                tl.where((rows >> level) ^ 1 == cols >> level, minus, zeros.to(dtype)),
            )
            inverse = dot(dot(blocks, corners, zeros).to(dtype), blocks, inverse)
    return inverse


@triton.jit
def _inverse_norms(overlaps: tl.tensor) -> tl.tensor:
    """From the diagonal of `x @ x.T`, which the tensor cores make sooner than the threads would."""
    tokens = tl.arange(0, overlaps.shape[0])
    return tl.rsqrt(tl.sum(tl.where(tokens[:, None] == tokens[None, :], overlaps, 0.0), 1) + EPS)


@triton.jit
def _decay(x: tl.tensor) -> tl.tensor:
    """`exp(x)` with no bias near 1, which thousands of chunks would add up."""
    series = 1.0 + x * (1.0 + x * (0.5 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return tl.where(tl.abs(x) < 0.1, series, exp(x))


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
            zeros = tl.zeros((CHUNK, CHUNK), tl.float32)
            q_norm, k_norm = tl.full((CHUNK,), 1.0, tl.float32), tl.full((CHUNK,), 1.0, tl.float32)
            if NORMALIZES:
                q_norm = _inverse_norms(dot(queries, tl.trans(queries), zeros))
            if DELTA:
                overlaps = dot(keys, tl.trans(keys), zeros)
                if NORMALIZES:
                    k_norm = _inverse_norms(overlaps)
            before = exp(tl.cumsum(gates, 0))
            tl.store(factor(factors, chunk, BETA, CHUNK), strength)
            tl.store(factor(factors, chunk, READS, CHUNK), before * k_norm)
            tl.store(factor(factors, chunk, ERASES, CHUNK), before * k_norm * -strength)
            tl.store(factor(factors, chunk, WRITES, CHUNK), exp(tl.cumsum(later, 0, reverse=True)) * k_norm)
            tl.store(factor(factors, chunk, QUERIES, CHUNK), before * q_norm * scale)
            tl.store(
                factor(factors, chunk, DECAY, CHUNK),
                _decay(tl.sum(gates, 0) + tl.zeros((CHUNK,), tl.float32)),
            )
            tl.store(factor(factors, chunk, Q_NORM, CHUNK), q_norm)
            tl.store(factor(factors, chunk, K_NORM, CHUNK), k_norm)
            decays = decays_between(gates, k) * k_norm[None, :]
            scores = dot(queries, tl.trans(keys), zeros) * decays * (q_norm * scale)[:, None]
            tl.store(square(mixing, chunk, CHUNK), tl.where(rows >= cols, scores, 0.0).to(dtype))
            if DELTA:
                lower = tl.where(rows > cols, overlaps * decays * (k_norm * strength)[:, None], 0.0)
                if NORMALIZES and dtype == tl.bfloat16:  # Its entries are small, and fp16 has more bits.
                    inverse = _inverse(lower, tl.float16)
                else:
                    inverse = _inverse(lower, dtype)
                tl.store(square(inverses, chunk, CHUNK), inverse.to(dtype))
