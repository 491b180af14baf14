"""The tiles of the adapters' kernels.

A wide matrix has a row for each token and `width` columns. A narrow one has NARROW, of which an adapter or a
stack of them has RANK. A factor is an adapter's `down`, RANK x width, or if it IS_UP its `up`, width x RANK.
"""

import triton
import triton.language as tl

from ...runtime.triton_tiles import row_mask, tile_pointers


@triton.jit
def wide_mask(
    row: tl.tensor,
    rows: tl.tensor,
    col: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    return row_mask(row, rows, ROWS) & (col + tl.arange(0, COLS)[None, :] < width)


@triton.jit
def load_wide(
    pointer: tl.tensor, row: tl.tensor, col: tl.tensor, inside: tl.tensor, width: tl.tensor
) -> tl.tensor:
    return tl.load(tile_pointers(pointer, width, row, col, inside), inside, 0)


@triton.jit
def dropped(
    x: tl.tensor, mask: tl.tensor, row: tl.tensor, col: tl.tensor, inside: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """A product, as in eager, where a dropped NaN stays."""
    if mask is not None:
        x = (x.to(tl.float32) * load_wide(mask, row, col, inside, width).to(tl.float32)).to(x.dtype)
    return x


@triton.jit
def narrow_tile(  # type: ignore[no-untyped-def]
    pointer: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    NARROW: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
):
    """Its pointers and mask. RANKS is the rank, padded."""
    inside = wide_mask(row, rows, 0, RANK, ROWS, RANKS)
    return tile_pointers(pointer, NARROW, row, 0, inside), inside


@triton.jit
def load_narrow(
    pointer: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    NARROW: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
) -> tl.tensor:
    pointers, inside = narrow_tile(pointer, row, rows, NARROW, RANK, ROWS, RANKS)
    return tl.load(pointers, inside, 0)


@triton.jit
def factor_tile(  # type: ignore[no-untyped-def]
    pointer: tl.tensor,
    col: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    IS_UP: tl.constexpr,
    RANKS: tl.constexpr,
    COLS: tl.constexpr,
):
    """The pointers and mask of RANKS x COLS."""
    ranks, cols = tl.arange(0, RANKS)[:, None], col + tl.arange(0, COLS)[None, :]
    if IS_UP:
        places = cols * RANK + ranks
    else:
        places = ranks * width + cols
    return pointer + places, (ranks < RANK) & (cols < width)


@triton.jit
def load_factor(
    pointer: tl.tensor,
    col: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    IS_UP: tl.constexpr,
    RANKS: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    pointers, inside = factor_tile(pointer, col, width, RANK, IS_UP, RANKS, COLS)
    return tl.load(pointers, inside, 0)


@triton.jit
def store_factor(
    pointer: tl.tensor,
    col: tl.tensor,
    value: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    IS_UP: tl.constexpr,
    RANKS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    pointers, inside = factor_tile(pointer, col, width, RANK, IS_UP, RANKS, COLS)
    tl.store(pointers, value, inside)


@triton.jit
def own_share(split: tl.tensor, splits: tl.tensor, size: tl.tensor, STEP: tl.constexpr):  # type: ignore[no-untyped-def]
    """The first and the end of this split's steps. A late split may have none."""
    steps = tl.cast((size + (STEP - 1)) // STEP, tl.int32)
    each = (steps + splits - 1) // splits
    return split * each, tl.minimum(split * each + each, steps)
