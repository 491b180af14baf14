"""The matrix is one long row, and each row of a tile lies within one block."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd

import triton.language as tl

from ...hardware import Chip, Tile, describe, plan_grid, plan_stream
from ...runtime.plan import VECTOR_BYTES, Buffer, Plan
from ...runtime.triton_launch import kernel, launch
from ...runtime.triton_tiles import own_tiles
from .reference import GROUP

LIVE_COPIES = 8
THREAD_STORES = 4


def run(plan: Plan, result: Buffer, block: int, inputs: Sequence[Buffer | None]) -> None:
    chip, count, itemsize = describe(plan.device), result.numel, result.dtype.itemsize
    tile, vector = _tile(chip, block, itemsize), gcd(VECTOR_BYTES // itemsize, count)
    tiles = -(-count // (tile.rows * tile.cols))
    launch(
        plan,
        nf4_dequantize,
        grid=plan_grid(chip, tiles),
        tile=tile,
        pointers=[*inputs, result],
        scalars=[count // vector, tiles],
        reads_rows=False,
        BLOCK=block,
        GROUP=GROUP,
        VECTOR=vector,
        # A thread loads just the bytes for its own stores, so that no number changes threads.
        RUN=max(1, min(vector, tile.cols) // 2),
    )


def _tile(chip: Chip, block: int, itemsize: int) -> Tile:
    """It lies within one group of blocks."""
    run = plan_stream(
        chip,
        width=None,
        row_stride=1,
        element_bytes=itemsize // 2,  # Little is read for what is written.
        live_copies=LIVE_COPIES * max(1, chip.row_alignment // 8),  # A chip may pad a joined pair.
        thread_elements=THREAD_STORES * VECTOR_BYTES // itemsize,
    )
    cols = min(block, run.cols)
    return replace(run, rows=min(run.cols // cols, GROUP), cols=cols)


@kernel
def nf4_dequantize(
    packed: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    scale_table: tl.tensor,
    group_scales: tl.tensor,
    offset: tl.tensor,
    result: tl.tensor,
    vectors: tl.int64,
    tiles: tl.int32,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    VECTOR: tl.constexpr,
    RUN: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = ROWS * COLS
    rows = tl.arange(0, ROWS)[:, None]
    first, end, step = own_tiles(tiles, LOOPS)
    for tile in range(first, end, step):
        index = tl.cast(tile, tl.int64)
        left = tl.cast(tl.minimum(vectors - index * (SIZE // VECTOR), SIZE // VECTOR), tl.int32)
        if VECTOR > 1:
            bytes_left = left * (VECTOR // 2)
        else:
            bytes_left = (left + 1) // 2
        places = rows * (COLS // 2) + tl.arange(0, COLS // 2)[None, :]
        places = tl.max_contiguous(tl.multiple_of(places, [1, RUN]), [1, RUN])
        pairs = tl.load(packed + index * (SIZE // 2) + places, places < bytes_left, 0).to(tl.int32)
        block = index * SIZE // BLOCK
        scale = tl.load(scales + block + rows, rows * COLS < left * VECTOR, 0)
        if offset is not None:
            scale = tl.load(scale_table + scale.to(tl.int32)) * tl.load(group_scales + block // GROUP)
            scale += tl.load(offset)
        # The table is one cache line, so a warp's lookup is one access. Choosing would take 15 instructions.
        even, odd = tl.load(table + (pairs >> 4)) * scale, tl.load(table + (pairs & 15)) * scale
        values = tl.reshape(tl.join(even, odd), (ROWS, COLS)).to(result.dtype.element_ty)
        places = rows * COLS + tl.arange(0, COLS)[None, :]
        tl.store(result + index * SIZE + places, values, places < left * VECTOR)
