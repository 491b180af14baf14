"""What the planner needs to know about a chip."""

from dataclasses import dataclass

KIB = 1024
MAX_TILES = 2**31 - 1  # Kernels count tiles in 32 bits.


@dataclass(frozen=True)
class GemmTile:
    """A half-precision GEMM's tile: `rows` x `cols` outputs (M x N), `depth` (K) at a time."""

    rows: int
    cols: int
    depth: int
    stages: int
    warps: int


Tiers = tuple[tuple[int, GemmTile], ...]
"""In rising order: the mean rows per expert from which a tile is used, and the tile."""

_MANY_ROWS = 17, GemmTile(rows=64, cols=64, depth=32, stages=2, warps=4)


@dataclass(frozen=True, kw_only=True)
class GroupedGemmTiles:
    """The tiles of a mixture of experts' GEMMs. The defaults fit 32 KiB of shared memory."""

    plain: Tiers = (0, GemmTile(rows=16, cols=64, depth=64, stages=2, warps=4)), _MANY_ROWS
    packed: Tiers = (0, GemmTile(rows=16, cols=64, depth=128, stages=2, warps=4)), _MANY_ROWS
    """For MXFP4 weights."""
    fp32: GemmTile = GemmTile(rows=32, cols=64, depth=16, stages=2, warps=4)
    decodes_in_bf16: bool = False
    """Only where bf16 GEMMs are known to keep subnormal numbers."""
    blas_rows: int | None = None
    """From this many rows for each expert, torch's grouped GEMM is known to be the faster."""


@dataclass(frozen=True, kw_only=True)
class AdapterTiles:
    """For LoRA's kernels at rank 16, which is their `depth`. The defaults fit 32 KiB of shared memory."""

    shrink: GemmTile = GemmTile(rows=32, cols=128, depth=16, stages=2, warps=4)
    expand: GemmTile = GemmTile(rows=32, cols=128, depth=16, stages=1, warps=4)
    outer: GemmTile = GemmTile(rows=64, cols=64, depth=16, stages=2, warps=4)
    gate: GemmTile = GemmTile(rows=32, cols=64, depth=16, stages=2, warps=4)
    gate_backward: GemmTile = GemmTile(rows=32, cols=64, depth=16, stages=2, warps=4)


@dataclass(frozen=True)
class MatvecTile(GemmTile):
    splits: int = 1
    """Parts of K that one program multiplies side by side."""


@dataclass(frozen=True, kw_only=True)
class DecodeTiles:
    """For one step of decoding. The defaults fit 32 KiB of shared memory."""

    one_row: MatvecTile = MatvecTile(rows=1, cols=2, depth=2048, stages=1, warps=4)
    whole_row: MatvecTile | None = None
    """For a width that only this one takes in one load."""
    few_rows: MatvecTile = MatvecTile(rows=16, cols=32, depth=64, stages=2, warps=2)
    thin_height: int = 256
    """With up to so many outputs, as an adapter or a router has, each row of inputs has its own programs."""
    tall_height: int = MAX_TILES
    """From so many rows of weights there are programs to spare, and each does better with half the warps."""
    one_packed_row: MatvecTile = MatvecTile(rows=1, cols=2, depth=2048, stages=1, warps=4)
    """For 4-bit weights."""
    few_packed_rows: MatvecTile | None = MatvecTile(rows=16, cols=16, depth=128, stages=1, warps=4)
    """None with no tensor cores."""
    shuffles: bool = False
    """Whether codes are looked up across a warp's lanes, in NVIDIA's assembly."""
    attention: GemmTile = GemmTile(rows=16, cols=16, depth=128, stages=1, warps=8)
    """Query heads, and tokens for a head of that `depth`."""
    head_bytes: int = 512
    """A wider head would spill, and is left to the reference."""


@dataclass(frozen=True)
class ScanTiles:
    """For the recurrences of linear attention, in half precision with heads of 128."""

    chunk: int
    values: int
    """The part of a head's values that one program walks through a document with."""
    stages: int
    warps: int
    keys: int
    """The part of a head's keys whose gradient is made at once."""
    widest: int = 256
    """A wider head is left to the reference."""
    holds_values: bool = False
    """Whether all of a chunk's values stay on chip while the parts of its keys are prefetched."""
    registers: int | None = None
    """A thread's most, in the kernel that prepares chunks, which waits for latency."""


@dataclass(frozen=True, kw_only=True)
class Chip:
    """A description of one accelerator. Kernels see a chip only through plans made from this."""

    name: str
    vendor: str
    cores: int
    on_chip_bytes: int
    """Memory for the live tiles of one program: registers on a GPU, the Unified Buffer on Ascend."""
    on_chip_source: str = "its description"
    """Where that size came from."""
    buffers: int = 1
    """How many copies of each tile the compiler keeps, to load one while it works on another."""
    margin: float = 1.0
    """The share of that memory that a plan may use, unless it asks for another."""
    row_alignment: int = 1
    """On chip, a tile's last dimension is padded to a multiple of this many bytes."""
    warp_width: int = 1
    max_warps: int = 1
    scarce_registers: bool = False
    """Whether its compiler spills where others just fit."""
    tile_bytes: int = 4 * KIB
    """How much of each tensor a program should move at once to keep the memory bus busy."""
    scan_elements: int = MAX_TILES
    """The largest block in which a program should walk along a row."""
    max_grid: int = MAX_TILES
    programs_per_core: int | None = None
    """Set where it is best to start only so many, each with a loop over its tiles."""
    shared_bytes: int = 0
    """Memory that the threads of one program share."""
    prefetch_bytes: int = 0
    """Memory into which a program can load its next tiles while it works on this one."""
    gemm_tile: GemmTile | None = None
    """Only where Triton's GEMM is known to keep up with the vendor's BLAS."""
    grouped: GroupedGemmTiles = GroupedGemmTiles()
    adapter_tiles: AdapterTiles | None = AdapterTiles()
    """None where torch's GEMMs make the adapters' products."""
    decode: DecodeTiles = DecodeTiles()
    scan: ScanTiles | None = ScanTiles(16, 32, 1, 4, 32)
    """None with no tensor cores."""
    selects_pointers: bool = False
    """Whether one launch can serve several matrices. AMD's and Ascend's compilers fail on that."""
    has_fp8: bool = False
    """Whether it converts to E4M3, and torch multiplies that with a scale for each row."""
    has_slow_roots: bool = False
    """Whether an exact root and division for each element are known to take longer than its memory."""
    has_pdl: bool = False
    """Whether a kernel can start before the previous one has ended."""

    def __post_init__(self) -> None:
        for name in _COUNTS:
            value = getattr(self, name)
            if type(value) is not int or value < 1:
                raise ValueError(f"{name} of {self.name} must be a whole number above zero; got {value!r}")
        if self.tile_bytes & (self.tile_bytes - 1) or self.tile_bytes < 16:
            raise ValueError(
                f"tile_bytes of {self.name} must be a power of two from 16; got {self.tile_bytes}"
            )
        if self.programs_per_core is not None and self.programs_per_core < 1:
            raise ValueError(f"programs_per_core of {self.name} must be above zero, or None")
        check_margin(self.margin)

    @property
    def most_programs(self) -> int:
        return min(self.max_grid, self.cores * (self.programs_per_core or MAX_TILES))

    @property
    def caps_grid(self) -> bool:
        """Whether a launch can have fewer programs than tiles, so that kernels must loop."""
        return self.most_programs < MAX_TILES


_COUNTS = (
    *("cores", "on_chip_bytes", "buffers", "row_alignment", "warp_width", "max_warps"),
    *("tile_bytes", "scan_elements", "max_grid"),
)


def check_margin(margin: float) -> None:
    if isinstance(margin, bool) or not isinstance(margin, (int, float)) or not 0 < margin <= 1:
        raise ValueError(f"margin must be above 0 and at most 1; got {margin!r}")


# Small on purpose: small inputs then reach the looped paths of every kernel.
INTERPRETER = Chip(
    name="Triton's interpreter",
    vendor="cpu",
    cores=2,
    on_chip_bytes=64 * KIB,
    warp_width=32,
    max_warps=4,
    tile_bytes=8 * KIB,
    max_grid=3,
    selects_pointers=True,
    scan=ScanTiles(16, 16, 1, 1, 16),
    decode=DecodeTiles(
        one_row=MatvecTile(1, 8, 64, 1, 1),
        few_rows=MatvecTile(16, 16, 64, 1, 1, splits=2),
        thin_height=4,
        one_packed_row=MatvecTile(1, 8, 128, 1, 1),
        few_packed_rows=MatvecTile(16, 16, 128, 1, 1, splits=2),
        attention=GemmTile(16, 16, 128, 1, 1),
    ),
    gemm_tile=GemmTile(rows=4, cols=64, depth=32, stages=2, warps=4),
    grouped=GroupedGemmTiles(
        plain=((0, GemmTile(4, 32, 32, 2, 1)), (5, GemmTile(8, 32, 32, 2, 1))),
        packed=((0, GemmTile(4, 32, 32, 2, 1)), (5, GemmTile(8, 32, 64, 2, 1))),
        fp32=GemmTile(8, 32, 32, 2, 1),
    ),
)
