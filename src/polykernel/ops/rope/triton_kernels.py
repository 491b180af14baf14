"""The rotary kernel: one program turns all heads of a token. Strides arrive in units of VECTOR."""

import triton
import triton.language as tl

from ...runtime.triton_launch import kernel
from ...runtime.triton_tiles import load_tile, own_tiles, row_mask, store_tile


@triton.jit
def load_pairs(  # type: ignore[no-untyped-def]
    pointer: tl.tensor,
    stride: tl.tensor,
    head: tl.tensor,
    present: tl.tensor,
    pair: tl.tensor,
    ROTARY: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    """The first and second elements of PAIRS pairs, from `pair` on, for each head that is present."""
    if INTERLEAVED:
        mask = present & (2 * pair + tl.arange(0, 2 * PAIRS)[None, :] < ROTARY)
        both = load_tile(pointer, stride, head, 2 * pair, mask)
        first, second = tl.split(tl.reshape(both, (present.shape[0], PAIRS, 2)))
    else:
        mask = present & (pair + tl.arange(0, PAIRS)[None, :] < ROTARY // 2)
        first = load_tile(pointer, stride, head, pair, mask)
        second = load_tile(pointer, stride, head, pair + ROTARY // 2, mask)
    return first, second


@triton.jit
def store_pairs(
    pointer: tl.tensor,
    stride: tl.tensor,
    head: tl.tensor,
    present: tl.tensor,
    pair: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    ROTARY: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    if INTERLEAVED:
        mask = present & (2 * pair + tl.arange(0, 2 * PAIRS)[None, :] < ROTARY)
        both = tl.reshape(tl.join(first, second), (present.shape[0], 2 * PAIRS))
        store_tile(pointer, stride, head, 2 * pair, mask, both)
    else:
        mask = present & (pair + tl.arange(0, PAIRS)[None, :] < ROTARY // 2)
        store_tile(pointer, stride, head, pair, mask, first)
        store_tile(pointer, stride, head, pair + ROTARY // 2, mask, second)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    source_stride: tl.tensor,
    target_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    ROTARY: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALTERNATING: tl.constexpr,
) -> None:
    """All heads of one token of one tensor."""
    one = tl.full((1, 1), 1, tl.int1)
    for pair in range(0, ROTARY // 2, PAIRS):
        c1, c2 = load_pairs(cos, 0, 0, one, pair, ROTARY, PAIRS, INTERLEAVED)
        s1, s2 = load_pairs(sin, 0, 0, one, pair, ROTARY, PAIRS, INTERLEAVED)
        if ALTERNATING:
            c2, s1 = c1, s2
        if TRANSPOSED:
            s1, s2 = -s2, -s1
        for first in range(0, HEADS, ROWS):
            head, present = tl.cast(first, tl.int64), row_mask(first, HEADS, ROWS)
            x1, x2 = load_pairs(source, source_stride, head, present, pair, ROTARY, PAIRS, INTERLEAVED)
            y1, y2 = tl.fma(x1, c1, -x2 * s1), tl.fma(x2, c2, x1 * s2)
            store_pairs(target, target_stride, head, present, pair, y1, y2, ROTARY, PAIRS, INTERLEAVED)
    for col in range(ROTARY, SIZE, 2 * PAIRS):
        for first in range(0, HEADS, ROWS):
            head = tl.cast(first, tl.int64)
            mask = row_mask(first, HEADS, ROWS) & (col + tl.arange(0, 2 * PAIRS)[None, :] < SIZE)
            store_tile(
                target, target_stride, head, col, mask, load_tile(source, source_stride, head, col, mask)
            )


@kernel
def rope_kernel(
    q: tl.tensor,
    q_out: tl.tensor,
    k: tl.tensor,
    k_out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_outer: tl.int64,
    q_inner: tl.int64,
    q_head: tl.int64,
    q_out_outer: tl.int64,
    q_out_inner: tl.int64,
    q_out_head: tl.int64,
    k_outer: tl.int64,
    k_inner: tl.int64,
    k_head: tl.int64,
    k_out_outer: tl.int64,
    k_out_inner: tl.int64,
    k_out_head: tl.int64,
    cos_outer: tl.int64,
    cos_inner: tl.int64,
    sin_outer: tl.int64,
    sin_inner: tl.int64,
    tokens: tl.int64,
    inner_size: tl.int64,
    Q_HEADS: tl.constexpr,
    Q_SIZE: tl.constexpr,
    K_HEADS: tl.constexpr,
    K_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    ROTARY: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALTERNATING: tl.constexpr,
    VECTOR: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    first, end, step = own_tiles(tokens, LOOPS)
    for token in range(first, end, step):
        outer = tl.cast(token // inner_size, tl.int64)
        inner = token - outer * inner_size
        token_cos = cos + (outer * cos_outer + inner * cos_inner) * VECTOR
        token_sin = sin + (outer * sin_outer + inner * sin_inner) * VECTOR
        _rotate(
            q + (outer * q_outer + inner * q_inner) * VECTOR,
            q_out + (outer * q_out_outer + inner * q_out_inner) * VECTOR,
            tl.cast(q_head, tl.int64) * VECTOR,
            tl.cast(q_out_head, tl.int64) * VECTOR,
            token_cos,
            token_sin,
            Q_HEADS,
            Q_SIZE,
            ROWS,
            ROTARY,
            PAIRS,
            INTERLEAVED,
            TRANSPOSED,
            ALTERNATING,
        )
        if K_HEADS > 0:
            _rotate(
                k + (outer * k_outer + inner * k_inner) * VECTOR,
                k_out + (outer * k_out_outer + inner * k_out_inner) * VECTOR,
                tl.cast(k_head, tl.int64) * VECTOR,
                tl.cast(k_out_head, tl.int64) * VECTOR,
                token_cos,
                token_sin,
                K_HEADS,
                K_SIZE,
                ROWS,
                ROTARY,
                PAIRS,
                INTERLEAVED,
                TRANSPOSED,
                ALTERNATING,
            )
