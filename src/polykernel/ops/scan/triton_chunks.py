"""What the recurrences' kernels share: loading a chunk, and the factors kept for each of its tokens."""

import triton
import triton.language as tl

from ...runtime.triton_math import exp
from . import reference

EPS, LEAST_G = tl.constexpr(reference.EPS), tl.constexpr(reference.LEAST_G)
# `q` and `k` are multiplied as they are. Their norms, the decays and beta scale the products' rows.
BETA = tl.constexpr(0)
READS = tl.constexpr(1)  # Of a key's product with the chunk's first state, without beta.
WRITES = tl.constexpr(2)  # Of a key in the chunk's last state.
QUERIES = tl.constexpr(3)  # Of a query's product with the first state.
DECAY = tl.constexpr(4)  # Over the whole chunk, for each token alike.
ERASES = tl.constexpr(5)  # Minus READS times beta.
Q_NORM, K_NORM, FACTORS = tl.constexpr(6), tl.constexpr(7), tl.constexpr(8)


@triton.jit
def factor(factors: tl.tensor, chunk: tl.tensor, WHICH: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """Its pointers, for the chunk of that number among those of all heads."""
    return factors + (chunk * FACTORS + WHICH) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def square(matrices: tl.tensor, chunk: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    return (
        matrices
        + chunk * (CHUNK * CHUNK)
        + (tl.arange(0, CHUNK)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :])
    )


@triton.jit
def load_rows(
    x: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    return tl.load(x + (rows * STRIDE + cols), (rows < count) & (cols < width), 0.0)


@triton.jit
def store_rows(
    x: tl.tensor, value: tl.tensor, count: tl.tensor, STRIDE: tl.constexpr, width: tl.tensor
) -> None:
    rows, cols = tl.arange(0, value.shape[0])[:, None], tl.arange(0, value.shape[1])[None, :]
    tl.store(x + (rows * STRIDE + cols), value.to(x.dtype.element_ty), (rows < count) & (cols < width))


@triton.jit
def load_columns(
    x: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    width: tl.tensor,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """Rows of `x` as columns, at the places `values`."""
    rows, cols = tl.arange(0, COUNT)[None, :], values[:, None]
    return tl.load(x + (rows * STRIDE + cols), (rows < count) & (cols < width), 0.0)


@triton.jit
def store_columns(
    x: tl.tensor,
    value: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    width: tl.tensor,
) -> None:
    rows, cols = tl.arange(0, value.shape[1])[None, :], values[:, None]
    tl.store(x + (rows * STRIDE + cols), value.to(x.dtype.element_ty), (rows < count) & (cols < width))


@triton.jit
def load_gates(g: tl.tensor, count: tl.tensor, HEADS: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    gates = tl.load(g + tl.arange(0, CHUNK) * HEADS, tl.arange(0, CHUNK) < count, 0.0).to(tl.float32)
    return tl.where(gates < LEAST_G, LEAST_G, gates)


@triton.jit
def decays_between(gates: tl.tensor, like: tl.tensor) -> tl.tensor:
    """From the column's token to the row's. Above the diagonal they are 1."""
    rows, cols = tl.arange(0, gates.shape[0])[:, None], tl.arange(0, gates.shape[0])[None, :]
    if like.dtype.element_ty == tl.float32:  # Differences would lose the small gates after a large one.
        decays = exp(tl.cumsum(tl.where(rows > cols, gates[:, None], 0.0), 0))
    else:
        sums = tl.cumsum(gates, 0)
        decays = tl.exp(tl.where(rows > cols, sums[:, None] - sums[None, :], 0.0))
    return decays
