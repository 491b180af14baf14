"""One kernel for both directions. A program takes all heads of a token, each as the two halves of its pairs.

Strides arrive in units of VECTOR.
"""

import triton
import triton.language as tl

from ...runtime.triton_launch import kernel
from ...runtime.triton_math import ASCEND, round_to
from ...runtime.triton_tiles import own_tiles, row_mask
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
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
):
    """All heads of one token of one tensor. With `grad` this is backward, which adds to the weight's sums."""
    COPIES: tl.constexpr = (
        1 if ASCEND else ROWS
    )  # With one for each head, threads load them as they load heads.
    every = tl.full((COPIES, 1), 1, tl.int1)
    c1, c2 = load_pairs(cos, 0, 0, every, 0, SIZE, PAIRS, INTERLEAVED)
    s1, s2 = load_pairs(sin, 0, 0, every, 0, SIZE, PAIRS, INTERLEAVED)
    w1, w2 = load_pairs(weight, 0, 0, every, 0, SIZE, PAIRS, INTERLEAVED)
    if OFFSET:
        w1, w2 = w1 + offset, w2 + offset
        if ROUNDS_FIRST:
            w1, w2 = round_to(w1, weight), round_to(w2, weight)
    for first in range(0, HEADS, ROWS):
        head, present = tl.cast(first, tl.int64), row_mask(first, HEADS, ROWS)
        x1, x2 = load_pairs(x, x_step, head, present, 0, SIZE, PAIRS, INTERLEAVED)
        squares = tl.fma(x1, x1, x2 * x2)
        if grad is None:
            scale = inverse_root(row_sum(squares), eps, SIZE)
            n1, n2 = (
                _weigh(x1 * scale, w1, x, weight, ROUNDS_FIRST),
                _weigh(x2 * scale, w2, x, weight, ROUNDS_FIRST),
            )
            y1, y2 = tl.fma(n1, c1, -n2 * s1), tl.fma(n2, c2, n1 * s2)
        else:
            g1, g2 = load_pairs(grad + grad_start, grad_step, head, present, 0, SIZE, PAIRS, INTERLEAVED)
            g1, g2 = tl.fma(g1, c1, g2 * s2), tl.fma(g2, c2, -g1 * s1)
            d1, d2 = g1 * w1, g2 * w2
            total, along = row_sums(squares, tl.fma(d1, x1, d2 * x2))
            # With eps = 0, an absent head's scale would be infinite and spoil the sums.
            scale = tl.where(present, inverse_root(total, eps, SIZE), 0.0)
            n1, n2, slope = x1 * scale, x2 * scale, along * scale * (-1.0 / SIZE)
            y1, y2 = tl.fma(n1, slope, d1) * scale, tl.fma(n2, slope, d2) * scale
            sum1, sum2 = tl.fma(g1, n1, sum1), tl.fma(g2, n2, sum2)
        store_pairs(result, result_step, head, present, 0, y1, y2, SIZE, PAIRS, INTERLEAVED)
    return sum1, sum2


@triton.jit
def _store_sums(
    sums: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    own, one = tl.cast(tl.program_id(0), tl.int64), tl.full((1, 1), 1, tl.int1)
    first, second = tl.sum(first, 0)[None, :], tl.sum(second, 0)[None, :]
    store_pairs(sums, SIZE, own, one, 0, first, second, SIZE, PAIRS, INTERLEAVED)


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
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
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
            Q_HEADS, SIZE, ROWS, PAIRS, INTERLEAVED, OFFSET, ROUNDS_FIRST,
        )  # fmt: skip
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
            K_HEADS, SIZE, ROWS, PAIRS, INTERLEAVED, OFFSET, ROUNDS_FIRST,
        )  # fmt: skip
    if q_sums is not None:
        _store_sums(q_sums, q1, q2, SIZE, PAIRS, INTERLEAVED)
        _store_sums(k_sums, k1, k2, SIZE, PAIRS, INTERLEAVED)
