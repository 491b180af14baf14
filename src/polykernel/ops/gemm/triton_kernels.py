"""The core's loads and epilogues for a transformer's linear layers."""

import triton
import triton.language as tl

from ...runtime.triton_launch import kernel
from ..activation.triton_kernels import activate
from .triton_core import gemm


@triton.jit
def _load_both(  # type: ignore[no-untyped-def]
    operands: tl.tensor, row: tl.tensor, col_tile: tl.tensor, term: tl.tensor, _: tl.constexpr
):
    """Two dots of half the width would read the inputs from shared memory twice, and lose to cuBLAS."""
    inputs, weights = operands
    both = weights.load([0, col_tile * weights.block_shape[1], term])
    return inputs.load([row, term]), both.reshape(2 * both.shape[1], both.shape[2]).T


@triton.jit
def _gate(
    state: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    row: tl.tensor,
    col_tile: tl.tensor,
    FUNCTION: tl.constexpr,
) -> None:
    out, up_is_first = state[0], state[1]
    place, left, right = [row, col_tile * left.shape[1]], left.to(out.dtype), right.to(out.dtype)
    if len(state) > 2:
        state[2].store(place, left)
        state[3].store(place, right)
    gate, up = tl.where(up_is_first != 0, right, left), tl.where(up_is_first != 0, left, right)
    # The tensor cores wait for this, and eager's own exponential and division would take 7% longer.
    value, _ = activate(gate.to(tl.float32), 0.0, FUNCTION, False)
    out.store(place, (value.to(out.dtype).to(tl.float32) * up.to(tl.float32)).to(out.dtype))


@kernel
def gated_gemm(
    inputs: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    row_tiles: tl.int32,
    col_tiles: tl.int32,
    up_is_first: tl.int32,
    FUNCTION: tl.constexpr,
    TERMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    """Any `first` and `second` get the products with the two `weights`."""
    if first is None:
        state = out, up_is_first
    else:
        state = out, up_is_first, first, second  # type: ignore[assignment]
    gemm(
        _load_both, (inputs, weights), _gate, state, FUNCTION,
        0, row_tiles, col_tiles, TERMS, ROWS, COLS, DEPTH, BAND, PROGRAMS,
    )  # fmt: skip


@triton.jit
def _load_in_turn(  # type: ignore[no-untyped-def]
    operands: tl.tensor, row: tl.tensor, col_tile: tl.tensor, term: tl.tensor, _: tl.constexpr
):
    """The pairs follow each other along K."""
    left, right, start = operands[0], operands[1], term * 0
    for pair in tl.static_range(2, len(operands), 3):
        if term >= operands[pair]:
            start, left, right = operands[pair], operands[pair + 1], operands[pair + 2]
    return left.load([row, term - start]), right.load([term - start, col_tile * right.block_shape[1]])


@triton.jit
def _store(
    out: tl.tensor, left: tl.tensor, right: tl.tensor, row: tl.tensor, col_tile: tl.tensor, _: tl.constexpr
) -> None:
    out.store([row, 2 * col_tile * left.shape[1]], left.to(out.dtype))
    out.store([row, (2 * col_tile + 1) * left.shape[1]], right.to(out.dtype))


@kernel
def summed_gemm(
    out: tl.tensor,
    left0: tl.tensor,
    right0: tl.tensor,
    left1: tl.tensor,
    right1: tl.tensor,
    left2: tl.tensor,
    right2: tl.tensor,
    row_tiles: tl.int32,
    col_tiles: tl.int32,
    start1: tl.int32,
    start2: tl.int32,
    TERMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    if left2 is None:
        operands = left0, right0, start1, left1, right1
    else:
        operands = left0, right0, start1, left1, right1, start2, left2, right2  # type: ignore[assignment]
    gemm(
        _load_in_turn, operands, _store, out, None,
        0, row_tiles, col_tiles, TERMS, ROWS, COLS, DEPTH, BAND, PROGRAMS,
    )  # fmt: skip
