"""One token. A program has all the keys' dims of a state, and COLS of the values'."""

import triton.language as tl

from ...runtime.triton_launch import kernel
from ...runtime.triton_math import exp
from ...runtime.triton_tiles import own_tiles
from .triton_chunks import EPS


@kernel
def scan_step(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    skip: tl.tensor,
    state: tl.tensor,
    result: tl.tensor,
    tiles: tl.int32,
    scale: tl.float32,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DELTA: tl.constexpr,
    NORMALIZES: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (VALUE_DIM + COLS - 1) // COLS
    first, last, step = own_tiles(tiles, LOOPS)
    for tile in range(first, last, step):
        own = tl.cast(tile // PARTS, tl.int64)
        row, head, dims = own // HEADS, own % HEADS, tl.arange(0, ROWS)[:, None]
        values = tile % PARTS * COLS + tl.arange(0, COLS)[None, :]
        places = (
            state
            + row * ROW_STRIDE
            + head * HEAD_STRIDE
            + dims.to(tl.int64) * KEY_STRIDE
            + values.to(tl.int64) * VALUE_STRIDE
        )
        exists = (dims < DIM) & (values < VALUE_DIM)
        matrix = tl.load(places, exists, 0.0).to(tl.float32) * exp(tl.load(g + own).to(tl.float32))
        query = tl.load(q + row * Q_STRIDE + head // GROUP * DIM + dims, dims < DIM, 0.0).to(tl.float32)
        key = tl.load(k + row * K_STRIDE + head // GROUP * DIM + dims, dims < DIM, 0.0).to(tl.float32)
        given = tl.load(v + row * V_STRIDE + head * VALUE_DIM + values, values < VALUE_DIM, 0.0).to(
            tl.float32
        )
        if NORMALIZES:
            query *= tl.rsqrt(tl.sum(query * query) + EPS)
            key *= tl.rsqrt(tl.sum(key * key) + EPS)
        new = given
        if DELTA:
            new -= tl.sum(key * matrix, 0)[None, :]
        matrix = tl.where(exists, matrix + key * (new * tl.load(beta + own).to(tl.float32)), 0.0)
        output = tl.sum(query * matrix, 0)[None, :] * scale
        if skip is not None:
            output += tl.load(skip + head).to(tl.float32) * given
        tl.debug_barrier()  # Several threads may read one element.
        tl.store(places, matrix.to(state.dtype.element_ty), exists)
        tl.store(result + own * VALUE_DIM + values, output.to(result.dtype.element_ty), values < VALUE_DIM)
