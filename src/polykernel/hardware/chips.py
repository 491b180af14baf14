"""What the planner needs to know about a chip."""

from dataclasses import dataclass

KIB = 1024
MOST_TILES = 2**31 - 1  # Kernels count tiles in 32 bits.


@dataclass(frozen=True)
class Product:
    """One program's share of a half-precision product: `rows` x `cols` results, `depth` terms at a time."""

    rows: int
    cols: int
    depth: int
    stages: int
    warps: int


# Four stages fill the shared memory. Two programs of 128 x 128 on each core take a quarter longer.
HOPPER_PRODUCT = Product(rows=128, cols=256, depth=64, stages=4, warps=8)


@dataclass(frozen=True)
class Chip:
    """A description of one accelerator. Kernels see a chip only through plans made from this."""

    name: str
    vendor: str
    cores: int
    warp_width: int
    max_warps: int
    on_chip_bytes: int
    """Room for the live tiles of one program: registers on a GPU, the Unified Buffer on Ascend."""
    tile_bytes: int
    """How much of each tensor a program should move at once to keep the memory bus busy."""
    max_grid: int = MOST_TILES
    prefetch_bytes: int = 0
    """Room into which a program can load its next tiles while it works on this one."""
    product: Product | None = None
    """Only where Triton's matrix product is known to keep up with the vendor's BLAS."""

    @property
    def caps_grid(self) -> bool:
        """Whether a launch can have fewer programs than tiles, so that kernels must loop."""
        return self.max_grid < MOST_TILES


def nvidia_chip(name: str, cores: int, shared_bytes: int, capability: int) -> Chip:
    prefetch = shared_bytes * 3 // 4  # Reductions need some of the shared memory too.
    product = HOPPER_PRODUCT if capability == 90 else None
    return Chip(name, "nvidia", cores, 32, 32, 256 * KIB, 4 * KIB, prefetch_bytes=prefetch, product=product)


def amd_chip(name: str, cores: int, warp_width: int) -> Chip:
    # A launch is limited to 2^32 threads, not programs.
    return Chip(name, "amd", cores, warp_width, 1024 // warp_width, 256 * KIB, 4 * KIB, max_grid=2**22 - 1)


def intel_chip(name: str, cores: int) -> Chip:
    return Chip(name, "intel", cores, 32, 16, on_chip_bytes=64 * KIB, tile_bytes=4 * KIB, max_grid=2**22 - 1)


def ascend_chip(name: str, cores: int) -> Chip:
    # Double buffering halves the 192 KiB Unified Buffer.
    return Chip(name, "ascend", cores, 1, 1, on_chip_bytes=96 * KIB, tile_bytes=16 * KIB, max_grid=65535)


# Small on purpose: small inputs then reach the looped paths of every kernel.
INTERPRETER = Chip(
    "Triton's interpreter", "interpreter", 2, 32, 4, 64 * KIB, 8 * KIB, 3, product=Product(4, 64, 32, 2, 4)
)
