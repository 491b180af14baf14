"""The persistent GEMM. A kernel gives it a function that loads operands by TMA, and one for the epilogue."""

import triton
import triton.language as tl

from ...runtime.triton_math import dot


@triton.jit
def _place(tile: tl.tensor, row_tiles: tl.tensor, col_tiles: tl.tensor, BAND: tl.constexpr):  # type: ignore[no-untyped-def]
    """Tiles run down the columns of BAND rows of tiles at a time, whose inputs stay in L2. 0 means all."""
    if BAND == 0:
        row_tile, col_tile = tile % row_tiles, tile // row_tiles
    else:
        top, rest = tile // (BAND * col_tiles) * BAND, tile % (BAND * col_tiles)
        height = tl.minimum(row_tiles - top, BAND)
        row_tile, col_tile = top + rest % height, rest // height
    return row_tile, col_tile


@triton.jit
def gemm(
    LOAD: tl.constexpr,
    operands: tl.tensor,
    EPILOGUE: tl.constexpr,
    state: tl.tensor,
    OPTION: tl.constexpr,
    first_row: tl.tensor,
    row_tiles: tl.tensor,
    col_tiles: tl.tensor,
    TERMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    """`LOAD(operands, row, col_tile, term, OPTION)` gives both blocks of a step.

    `EPILOGUE(state, left, right, row, col_tile, OPTION)` gets a tile's fp32 sums in two halves. Stored so,
    they leave room in shared memory for one more stage of operands.
    """
    # With a counter of its own, a tile's end can overlap the loads of the next.
    finished = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), row_tiles * col_tiles, PROGRAMS, flatten=True):
        row_tile, col_tile = _place(tile, row_tiles, col_tiles, BAND)
        row, total = first_row + row_tile * ROWS, tl.zeros((ROWS, COLS), tl.float32)
        for term in range(0, TERMS, DEPTH):
            inputs, weights = LOAD(operands, row, col_tile, term, OPTION)
            total = dot(inputs, weights, total)
        finished += PROGRAMS
        row_tile, col_tile = _place(finished, row_tiles, col_tiles, BAND)
        left, right = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, COLS // 2)), (0, 2, 1)))
        EPILOGUE(state, left, right, first_row + row_tile * ROWS, col_tile, OPTION)


@triton.jit
def load_linear(  # type: ignore[no-untyped-def]
    operands: tl.tensor, row: tl.tensor, col_tile: tl.tensor, term: tl.tensor, _: tl.constexpr
):
    """For `inputs @ weight.T`."""
    inputs, weight = operands
    return inputs.load([row, term]), weight.load([col_tile * weight.block_shape[0], term]).T
