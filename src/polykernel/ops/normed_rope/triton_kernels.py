"""One kernel for both directions. A program takes all heads of a token, each as the two halves of its pairs.

Past its first ROTARY elements, a head makes pairs that do not turn. Strides arrive in units of VECTOR.
"""

import triton
import triton.language as tl

from ...runtime.triton_launch import kernel
from ...runtime.triton_math import ASCEND, round_to
from ...runtime.triton_tiles import load_tile, own_tiles, row_mask, store_tile
from ..norm.triton_steps import inverse_root, row_sum, row_sums
from ..rope.triton_kernels import load_pairs, store_pairs


@triton.jit
def _weigh(
    normed: tl.tensor, scale: tl.tensor, x: tl.tensor, weight: tl.tensor, ROUNDS_FIRST: tl.constexpr
) -> tl.tensor:
    """The norm's output, rounded as it would have been stored."""
    if ROUNDS_FIRST:
        normed = round_to(normed, x)
    value = normed * scale
    if not ROUNDS_FIRST or x.dtype == weight.dtype:
        value = round_to(value, x)
    return value


@triton.jit
def _halves(present: tl.tensor, SIZE: tl.constexpr, ROTARY: tl.constexpr, PAIRS: tl.constexpr):  # type: ignore[no-untyped-def]
    """How far each pair's two elements lie from its own number, and the pairs' mask."""
    pair = tl.arange(0, PAIRS)[None, :]
    still = 1 - (pair < ROTARY // 2).to(tl.int32)  # A `where` would hide the alignment from the compiler.
    first, second = still * (ROTARY // 2), still * (SIZE // 2 - ROTARY // 2) + ROTARY // 2
    return first, second, present & (pair < SIZE // 2)


@triton.jit
def _load_heads(  # type: ignore[no-untyped-def]
    pointer: tl.tensor, stride: tl.tensor, head: tl.tensor, present: tl.tensor,
    SIZE: tl.constexpr, ROTARY: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    if INTERLEAVED or ROTARY == SIZE:
        x1, x2 = load_pairs(pointer, stride, head, present, 0, SIZE, PAIRS, INTERLEAVED)
    else:
        first, second, mask = _halves(present, SIZE, ROTARY, PAIRS)
        x1, x2 = load_tile(pointer, stride, head, first, mask), load_tile(pointer, stride, head, second, mask)
    return x1, x2


@triton.jit
def _store_heads(
    pointer: tl.tensor, stride: tl.tensor, head: tl.tensor, present: tl.tensor, x1: tl.tensor, x2: tl.tensor,
    SIZE: tl.constexpr, ROTARY: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    if INTERLEAVED or ROTARY == SIZE:
        store_pairs(pointer, stride, head, present, 0, x1, x2, SIZE, PAIRS, INTERLEAVED)
    else:
        first, second, mask = _halves(present, SIZE, ROTARY, PAIRS)
        store_tile(pointer, stride, head, first, mask, x1)
        store_tile(pointer, stride, head, second, mask, x2)


@triton.jit
def _turning(turned: tl.tensor, still: tl.tensor, SIZE: tl.constexpr, ROTARY: tl.constexpr) -> tl.tensor:
    if ROTARY < SIZE:
        turned = tl.where(tl.arange(0, turned.shape[1])[None, :] < ROTARY // 2, turned, still)
    return turned


@triton.jit
def _heads(  # type: ignore[no-untyped-def]
    x: tl.tensor,
    grad: tl.tensor,
    result: tl.tensor,
    weight: tl.tensor,
    x_step: tl.tensor,
    grad_start: tl.tensor,
    grad_step: tl.tensor,
    result_step: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    sum1: tl.tensor,
    sum2: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ALTERNATING: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
):
    """All heads of one token of one tensor. With `grad` this is backward, which adds to the weight's sums."""
    COPIES: tl.constexpr = (
        1 if ASCEND else ROWS
    )  # With one for each head, threads load them as they load heads.
    every = tl.full((COPIES, 1), 1, tl.int1)
    c1, c2 = load_pairs(cos, 0, 0, every, 0, ROTARY, PAIRS, INTERLEAVED)
    s1, s2 = load_pairs(sin, 0, 0, every, 0, ROTARY, PAIRS, INTERLEAVED)
    if ALTERNATING:
        c2, s1 = c1, s2
    w1, w2 = _load_heads(weight, 0, 0, every, SIZE, ROTARY, PAIRS, INTERLEAVED)
    if OFFSET:
        w1, w2 = w1 + offset, w2 + offset
        if ROUNDS_FIRST:
            w1, w2 = round_to(w1, weight), round_to(w2, weight)
    for first in range(0, HEADS, ROWS):
        head, present = tl.cast(first, tl.int64), row_mask(first, HEADS, ROWS)
        x1, x2 = _load_heads(x, x_step, head, present, SIZE, ROTARY, PAIRS, INTERLEAVED)
        squares = tl.fma(x1, x1, x2 * x2)
        if grad is None:
            scale = inverse_root(row_sum(squares), eps, SIZE)
            n1, n2 = (
                _weigh(x1 * scale, w1, x, weight, ROUNDS_FIRST),
                _weigh(x2 * scale, w2, x, weight, ROUNDS_FIRST),
            )
            y1 = _turning(tl.fma(n1, c1, -n2 * s1), n1, SIZE, ROTARY)
            y2 = _turning(tl.fma(n2, c2, n1 * s2), n2, SIZE, ROTARY)
        else:
            g1, g2 = _load_heads(
                grad + grad_start, grad_step, head, present, SIZE, ROTARY, PAIRS, INTERLEAVED
            )
            t1, t2 = tl.fma(g1, c1, g2 * s2), tl.fma(g2, c2, -g1 * s1)
            g1, g2 = _turning(t1, g1, SIZE, ROTARY), _turning(t2, g2, SIZE, ROTARY)
            d1, d2 = g1 * w1, g2 * w2
            total, along = row_sums(squares, tl.fma(d1, x1, d2 * x2))
            # With eps = 0, an absent head's scale would be infinite and spoil the sums.
            scale = tl.where(present, inverse_root(total, eps, SIZE), 0.0)
            n1, n2, slope = x1 * scale, x2 * scale, along * scale * (-1.0 / SIZE)
            y1, y2 = tl.fma(n1, slope, d1) * scale, tl.fma(n2, slope, d2) * scale
            sum1, sum2 = tl.fma(g1, n1, sum1), tl.fma(g2, n2, sum2)
        _store_heads(result, result_step, head, present, y1, y2, SIZE, ROTARY, PAIRS, INTERLEAVED)
    return sum1, sum2


@kernel
def normed_rope(
    q: tl.tensor,
    q_grad: tl.tensor,
    q_result: tl.tensor,
    k: tl.tensor,
    k_grad: tl.tensor,
    k_result: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    q_sums: tl.tensor,
    k_sums: tl.tensor,
    q_outer: tl.int64,
    q_inner: tl.int64,
    q_head: tl.int64,
    q_grad_outer: tl.int64,
    q_grad_inner: tl.int64,
    q_grad_head: tl.int64,
    q_result_outer: tl.int64,
    q_result_inner: tl.int64,
    q_result_head: tl.int64,
    k_outer: tl.int64,
    k_inner: tl.int64,
    k_head: tl.int64,
    k_grad_outer: tl.int64,
    k_grad_inner: tl.int64,
    k_grad_head: tl.int64,
    k_result_outer: tl.int64,
    k_result_inner: tl.int64,
    k_result_head: tl.int64,
    cos_outer: tl.int64,
    cos_inner: tl.int64,
    sin_outer: tl.int64,
    sin_inner: tl.int64,
    tokens: tl.int64,
    inner_size: tl.int64,
    eps: tl.float32,
    offset: tl.float32,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ALTERNATING: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
    VECTOR: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """In backward, each program sums the weights' gradients over its tokens, into its own row of `*_sums`."""
    q1 = tl.zeros((ROWS, PAIRS), tl.float32)
    q2, k1, k2 = q1, q1, q1
    first, end, step = own_tiles(tokens, LOOPS)
    for token in range(first, end, step):
        outer = tl.cast(token // inner_size, tl.int64)
        inner = token - outer * inner_size
        token_cos = cos + (outer * cos_outer + inner * cos_inner) * VECTOR
        token_sin = sin + (outer * sin_outer + inner * sin_inner) * VECTOR
        q1, q2 = _heads(
            q + (outer * q_outer + inner * q_inner) * VECTOR,
            q_grad,
            q_result + (outer * q_result_outer + inner * q_result_inner) * VECTOR,
            q_weight,
            tl.cast(q_head, tl.int64) * VECTOR,
            (outer * q_grad_outer + inner * q_grad_inner) * VECTOR,
            tl.cast(q_grad_head, tl.int64) * VECTOR,
            tl.cast(q_result_head, tl.int64) * VECTOR,
            token_cos, token_sin, q1, q2, eps, offset,
            Q_HEADS, SIZE, ROTARY, ROWS, PAIRS, INTERLEAVED, ALTERNATING, OFFSET, ROUNDS_FIRST,
        )  # fmt: skip
        if K_HEADS > 0:
            k1, k2 = _heads(
                k + (outer * k_outer + inner * k_inner) * VECTOR,
                k_grad,
                k_result + (outer * k_result_outer + inner * k_result_inner) * VECTOR,
                k_weight,
                tl.cast(k_head, tl.int64) * VECTOR,
                (outer * k_grad_outer + inner * k_grad_inner) * VECTOR,
                tl.cast(k_grad_head, tl.int64) * VECTOR,
                tl.cast(k_result_head, tl.int64) * VECTOR,
                token_cos, token_sin, k1, k2, eps, offset,
                K_HEADS, SIZE, ROTARY, ROWS, PAIRS, INTERLEAVED, ALTERNATING, OFFSET, ROUNDS_FIRST,
            )  # fmt: skip
    if q_sums is not None:
        own, one = tl.cast(tl.program_id(0), tl.int64), tl.full((1, 1), 1, tl.int1)
        dq1, dq2 = tl.sum(q1, 0)[None, :], tl.sum(q2, 0)[None, :]
        _store_heads(q_sums, SIZE, own, one, dq1, dq2, SIZE, ROTARY, PAIRS, INTERLEAVED)
        if K_HEADS > 0:
            dk1, dk2 = tl.sum(k1, 0)[None, :], tl.sum(k2, 0)[None, :]
            _store_heads(k_sums, SIZE, own, one, dk1, dk2, SIZE, ROTARY, PAIRS, INTERLEAVED)
