"""The operators' tiles, warps and grids: within what `plan_tiles` says fits, the size that is fastest.

A tile does not depend on the number of rows, so a new sequence length compiles nothing. Only the experts'
GEMMs have up to three.
"""

from dataclasses import dataclass, replace

from .chips import MAX_TILES, Chip, GemmTile, MatvecTile, ScanTiles
from .tiling import ceil_power_of_two, footprint, plan_tiles

COMPUTE_BYTES = 4  # Kernels widen what they load to fp32.
ACCESS_BYTES = 16
SMALLEST_SIDE, SMALLEST_PACKED_SIDE = 16, 32  # Of a GEMM tile: tl.dot's minimum, and an MX block.
PACKED_DEPTH = 128  # The longest block of 4-bit weights that `matvec` takes.
MAX_TILE_SPAN = 2**30  # Offsets inside a tile are 32-bit; only its base is 64-bit.


@dataclass(frozen=True)
class Tile:
    """The block that one program holds at a time. Both sides are powers of two."""

    rows: int
    cols: int
    warps: int
    on_chip_bytes: int = 0
    why: str = ""

    def count(self, rows: int, width: int) -> int:
        """How many tiles cover `rows` x `width`."""
        return -(-rows // self.rows) * -(-width // self.cols)


def plan_stream(
    chip: Chip,
    *,
    width: int | None,
    row_stride: int,
    element_bytes: int,
    live_copies: int,
    thread_elements: int,
) -> Tile:
    """A tile for element-wise work, whose rows may be cut anywhere. `width=None` is one endless row.

    `live_copies` counts the fp32 tiles alive at once, and `thread_elements` is the most that one
    thread should hold of each.
    """
    # With no reduction to share, smaller programs retire and are replaced sooner.
    elements = min(_capacity(chip, live_copies), chip.tile_bytes // 2 // element_bytes)
    cols = elements
    if width is not None:
        while cols > 1 and -width % cols > width // 8:  # Pad a row by an eighth at most.
            cols //= 2
    rows = _stacked_rows(chip, cols, elements, row_stride, element_bytes)
    why = "all that fits" if elements == _capacity(chip, live_copies) else "enough to keep the bus busy"
    return _tile(chip, rows, cols, _warps(chip, rows * cols, thread_elements), live_copies, why)


def plan_rows(
    chip: Chip,
    *,
    width: int,
    row_stride: int,
    element_bytes: int,
    live_copies: int,
    thread_elements: int,
    max_rows: int | None = None,
) -> Tile:
    """A tile of whole rows. If one row does not fit, `cols < width` and the kernel must loop over it.

    `max_rows` is for a number of rows that the model fixes, such as its heads.
    """
    capacity = _capacity(chip, live_copies)
    cols = min(ceil_power_of_two(width), capacity)
    elements = min(capacity, chip.tile_bytes // element_bytes)
    if max_rows is not None:
        elements = min(elements, cols * ceil_power_of_two(max_rows))
    rows = _stacked_rows(chip, cols, elements, row_stride, element_bytes)
    # Padding beyond a lone row is compiled away; in a stack of rows it takes up threads.
    warps = _warps(chip, rows * cols if rows > 1 else min(width, cols), thread_elements)
    in_parts = f"a row of {width} does not fit, and is read in parts"
    why = f"whole rows of {width}" if width <= cols else in_parts
    return _tile(chip, rows, cols, warps, live_copies, why)


def plan_scan(
    chip: Chip, *, width: int, element_bytes: int, live_copies: int, depth: int, warps: int
) -> Tile:
    """A block for walking along one long row: `rows` consecutive runs of `cols` elements.

    One run is one 128-bit access by each thread of at most `warps` warps, and there are at most `depth`.
    """
    most = min(_capacity(chip, live_copies), _floor_power_of_two(chip.scan_elements))
    elements = min(ceil_power_of_two(width), most)
    thread_elements = ACCESS_BYTES // element_bytes
    # A chip without threads has only its tile's size to keep the bus busy.
    run = max(
        min(warps, chip.max_warps) * chip.warp_width * thread_elements, chip.tile_bytes // 2 // element_bytes
    )
    cols = min(elements, run)
    warps, why = _warps(chip, cols, thread_elements), f"blocks along a row of {width}"
    return _tile(chip, min(depth, elements // cols), cols, warps, live_copies, why)


def plan_gemm(gemm: GemmTile) -> Tile:
    """Its accumulator is in registers. Its operands are in shared memory."""
    why = f"the chip's GEMM tile, with {gemm.stages} stages of depth {gemm.depth}"
    return Tile(gemm.rows, gemm.cols, gemm.warps, gemm.rows * gemm.cols * COMPUTE_BYTES, why)


def plan_grouped(
    chip: Chip, *, rows_per_expert: float, width: int, element_bytes: int, packed: bool = False
) -> GemmTile:
    """For the experts' GEMMs: the one choice that follows the number of rows, among a few tiles."""
    gemms = chip.grouped
    tiers = gemms.packed if packed else gemms.plain
    gemm = [gemm for least, gemm in tiers if least <= rows_per_expert][-1]
    if element_bytes == COMPUTE_BYTES:
        gemm = replace(gemms.fp32, rows=min(gemms.fp32.rows, gemm.rows))
    least = SMALLEST_PACKED_SIDE if packed else SMALLEST_SIDE
    cols = min(gemm.cols, max(least, ceil_power_of_two(width)))
    # Deep enough that each thread has a whole 128-bit load of the taller operand that is not packed.
    lines = gemm.rows if packed else max(gemm.rows, cols)
    full_loads = gemm.warps * chip.warp_width * ACCESS_BYTES // (lines * element_bytes)
    return replace(gemm, cols=cols, depth=max(gemm.depth, least, full_loads))


def plan_adapter(chip: Chip, rank: int, kernel: str, *, has_mask: bool = False) -> GemmTile:
    """Its `depth` is the rank, padded. Where registers would run out, it has half the columns."""
    gemm: GemmTile = getattr(chip.adapter_tiles, kernel)
    depth = max(gemm.depth, ceil_power_of_two(rank))
    has_more_loads = kernel == "gate_backward" and (has_mask or 2 * rank % ACCESS_BYTES != 0)
    if depth <= gemm.depth * (1 if kernel == "gate_backward" else 2) and not has_more_loads:
        return replace(gemm, depth=depth)
    # Each thread should still have a whole 128-bit load.
    rows = max(gemm.rows, gemm.warps * chip.warp_width * ACCESS_BYTES // gemm.cols)
    return replace(gemm, depth=depth, rows=rows, cols=gemm.cols // 2)


def plan_matvec(
    chip: Chip, *, rows: int, width: int, height: int, element_bytes: int, matrices: int, is_packed: bool
) -> MatvecTile:
    """A program has as many bytes of weights in flight, whatever their dtype and the number of matrices."""
    tiles, is_tall = chip.decode, height * matrices >= chip.decode.tall_height
    gemm = tiles.few_packed_rows if is_packed else tiles.few_rows
    if (
        gemm
        and rows > 1
        and height > tiles.thin_height
        and not (is_packed and element_bytes == COMPUTE_BYTES)
    ):
        least = PACKED_DEPTH if is_packed else SMALLEST_SIDE
        if element_bytes == COMPUTE_BYTES:  # Without tensor cores, a whole K step is in registers.
            return MatvecTile(SMALLEST_SIDE, SMALLEST_SIDE, 2 * SMALLEST_SIDE, gemm.stages, gemm.warps)
        rows = gemm.rows if rows <= gemm.rows else SMALLEST_SIDE
        return replace(gemm, rows=rows, depth=max(least, gemm.depth // matrices))
    if is_packed:
        gemm = tiles.one_packed_row
        while gemm.warps > 1 and (is_tall or -width % gemm.depth > width // 6):  # Idle lanes take as long.
            gemm, is_tall = replace(gemm, depth=gemm.depth // 2, warps=gemm.warps // 2), False
        return gemm
    gemm, whole = tiles.one_row, tiles.whole_row
    if height <= tiles.thin_height:  # It is bound by latency, so a program takes all that it can of one row.
        gemm = whole if whole and gemm.depth < width else gemm
        depth = min(gemm.cols * gemm.depth // matrices // 2, ceil_power_of_two(width))
        return replace(
            gemm, cols=1, depth=depth, warps=min(gemm.warps * max(depth // gemm.depth, 1), chip.max_warps)
        )
    gemm = whole if whole and gemm.depth < width <= whole.depth else gemm
    depth = min(gemm.depth, ceil_power_of_two(width))
    cols = min(gemm.cols * gemm.depth // depth // (matrices * element_bytes // 2), SMALLEST_SIDE)
    return replace(gemm, cols=max(cols, 1), depth=depth, warps=gemm.warps // 2 if is_tall else gemm.warps)


def plan_decode_attention(chip: Chip, *, dim: int, element_bytes: int) -> GemmTile:
    gemm = chip.decode.attention
    tokens = max(
        SMALLEST_SIDE, min(gemm.cols * gemm.depth // dim, 2 * gemm.cols) // (element_bytes // 2) ** 2
    )
    full_loads = tokens * dim * element_bytes // (ACCESS_BYTES * chip.warp_width)  # Warps that have one each.
    return replace(gemm, cols=tokens, depth=dim, warps=max(min(gemm.warps, full_loads), 1))


def plan_recurrence(chip: Chip, dim: int, value_dim: int, element_bytes: int) -> ScanTiles | None:
    tiles = chip.scan
    if (
        tiles is None
        or max(dim, value_dim) > tiles.widest
        or (element_bytes == COMPUTE_BYTES and max(dim, value_dim) > 128)
    ):
        return None
    if element_bytes == COMPUTE_BYTES:  # Without tensor cores, a whole K step is in registers.
        return ScanTiles(SMALLEST_SIDE, SMALLEST_SIDE, 1, tiles.warps, SMALLEST_SIDE)
    tiles = replace(tiles, values=min(tiles.values, max(ceil_power_of_two(value_dim), SMALLEST_SIDE)))
    if max(dim, value_dim) > 128:
        return replace(tiles, chunk=max(tiles.chunk // 2, SMALLEST_SIDE), holds_values=False, registers=None)
    # In chunks of 64, ptxas 12.8 miscompiles the gradients of some narrow keys. `check` sees that.
    return tiles if min(dim, value_dim) >= 64 else replace(tiles, chunk=min(tiles.chunk, 32))


def plan_grid(chip: Chip, tiles: int, *, per_core: int | None = None) -> int:
    """How many programs to start for `tiles` tiles. Each program loops over its share.

    Kernels that keep a running sum per program ask for only `per_core` programs on each core.
    """
    return min(tiles, chip.most_programs, tiles if per_core is None else chip.cores * per_core)


def plan_stages(chip: Chip, tile: Tile, *, loaded_bytes: int) -> int:
    """How many tiles a looping program should have in flight, given the bytes it loads for each element."""
    return 1 + min(2, chip.prefetch_bytes // (tile.rows * tile.cols * loaded_bytes))


def _capacity(chip: Chip, live_copies: int) -> int:
    row = plan_tiles(chip, [MAX_TILES], tiled=0, element_bytes=COMPUTE_BYTES, live_copies=live_copies)
    return row.block[0]


def _tile(chip: Chip, rows: int, cols: int, warps: int, live_copies: int, why: str) -> Tile:
    taken = footprint(chip, (rows, cols), COMPUTE_BYTES, live_copies)
    return Tile(rows, cols, warps, taken, f"{why}; {live_copies} live copies")


def _stacked_rows(chip: Chip, cols: int, elements: int, row_stride: int, element_bytes: int) -> int:
    padded = max(cols, -(-chip.row_alignment // min(element_bytes, COMPUTE_BYTES)))
    return _floor_power_of_two(max(1, min(elements // padded, MAX_TILE_SPAN // max(1, row_stride))))


def _warps(chip: Chip, elements: int, thread_elements: int) -> int:
    return min(ceil_power_of_two(-(-elements // (chip.warp_width * thread_elements))), chip.max_warps)


def _floor_power_of_two(value: int) -> int:
    return 1 << (value.bit_length() - 1)
