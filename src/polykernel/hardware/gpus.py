"""The GPUs of NVIDIA, AMD and Intel, from a device or by a target's name."""

from functools import partial
from typing import Any

import torch

from .chips import (
    KIB,
    MAX_TILES,
    AdapterTiles,
    Chip,
    DecodeTiles,
    GemmTile,
    GroupedGemmTiles,
    MatvecTile,
    ScanTiles,
)

# Four stages fill the shared memory. Two programs of 128 x 128 on each core take a quarter longer.
HOPPER_TILE = GemmTile(rows=128, cols=256, depth=64, stages=4, warps=8)
HOPPER_GROUPED = GroupedGemmTiles(
    plain=((0, GemmTile(rows=16, cols=64, depth=128, stages=4, warps=4)), (17, HOPPER_TILE)),
    packed=(
        (0, GemmTile(rows=8, cols=64, depth=256, stages=3, warps=4)),
        (5, GemmTile(rows=16, cols=64, depth=128, stages=4, warps=4)),
        (48, GemmTile(rows=128, cols=128, depth=64, stages=4, warps=8)),
    ),
    decodes_in_bf16=True,
    blas_rows=256,
)
HOPPER_ADAPTERS = AdapterTiles(
    shrink=GemmTile(rows=64, cols=128, depth=16, stages=4, warps=4),
    expand=GemmTile(rows=64, cols=128, depth=16, stages=1, warps=4),
    outer=GemmTile(rows=128, cols=128, depth=16, stages=3, warps=8),
    gate=GemmTile(rows=64, cols=64, depth=16, stages=3, warps=4),
    gate_backward=GemmTile(rows=64, cols=64, depth=16, stages=3, warps=4),
)
HOPPER_DECODE = DecodeTiles(
    one_row=MatvecTile(rows=1, cols=4, depth=2048, stages=1, warps=8),
    whole_row=MatvecTile(rows=1, cols=4, depth=4096, stages=1, warps=8),
    few_rows=MatvecTile(rows=8, cols=16, depth=128, stages=4, warps=4, splits=4),
    one_packed_row=MatvecTile(rows=1, cols=8, depth=2048, stages=1, warps=8),
    tall_height=16384,
    few_packed_rows=MatvecTile(rows=8, cols=16, depth=256, stages=1, warps=4, splits=4),
    shuffles=True,
    attention=GemmTile(rows=16, cols=64, depth=128, stages=1, warps=4),
)
HOPPER_SCAN = ScanTiles(chunk=64, values=64, stages=3, warps=4, keys=32, holds_values=True, registers=168)
BLACKWELL_SCAN = ScanTiles(chunk=32, values=64, stages=1, warps=8, keys=64)
MMA_SCAN = ScanTiles(chunk=16, values=64, stages=1, warps=8, keys=64)  # Longer chunks spill.
# Before Ampere, Triton multiplies without tensor cores, and holds a whole K step in registers.
FIRST_WITH_MMA = 80
FMA_GROUPED = GroupedGemmTiles(
    plain=(
        (0, GemmTile(rows=16, cols=64, depth=16, stages=2, warps=4)),
        (17, GemmTile(rows=64, cols=64, depth=16, stages=2, warps=4)),
    ),
    packed=(
        (0, GemmTile(rows=16, cols=64, depth=32, stages=2, warps=2)),
        (17, GemmTile(rows=32, cols=32, depth=32, stages=2, warps=4)),
    ),
)
FMA_DECODE = DecodeTiles(
    few_rows=MatvecTile(rows=16, cols=16, depth=64, stages=2, warps=2), few_packed_rows=None, head_bytes=256
)
# A wave of 32 has half the threads to decode with, and spills with the usual tiles.
RDNA_GROUPED = GroupedGemmTiles(
    packed=((0, GemmTile(rows=16, cols=64, depth=64, stages=2, warps=4)), *GroupedGemmTiles().packed[1:]),
    fp32=GemmTile(rows=32, cols=64, depth=16, stages=2, warps=8),
)
FEWER_THAN_2_32_THREADS = 2**22 - 1  # AMD and Intel limit a launch's threads, not its programs.


def nvidia_chip(name: str, cores: int, shared_bytes: int, capability: int) -> Chip:
    grouped = FMA_GROUPED if capability < FIRST_WITH_MMA else GroupedGemmTiles()
    adapters = None if capability < FIRST_WITH_MMA else AdapterTiles()
    return Chip(
        name=name,
        vendor="nvidia",
        cores=cores,
        on_chip_bytes=256 * KIB,
        on_chip_source="a core's registers",
        warp_width=32,
        max_warps=32,
        scarce_registers=capability >= 100,
        scan_elements=4096 if capability < 75 else MAX_TILES,  # On Volta, the loss spills with more.
        shared_bytes=shared_bytes,
        prefetch_bytes=shared_bytes * 3 // 4,  # Reductions need some of it too.
        gemm_tile=HOPPER_TILE if capability == 90 else None,
        has_slow_roots=capability == 90,
        grouped=HOPPER_GROUPED if capability == 90 else grouped,
        adapter_tiles=HOPPER_ADAPTERS if capability == 90 else adapters,
        decode=HOPPER_DECODE
        if capability == 90
        else FMA_DECODE
        if capability < FIRST_WITH_MMA
        else DecodeTiles(),
        scan=None
        if capability < FIRST_WITH_MMA
        else {90: HOPPER_SCAN, 100: BLACKWELL_SCAN}.get(capability, MMA_SCAN),
        selects_pointers=True,
        has_fp8=capability >= 89,
        has_pdl=capability == 90,  # Later chips have it too, but have not run it.
    )


def amd_chip(name: str, cores: int, warp_width: int, shared_bytes: int = 64 * KIB) -> Chip:
    return Chip(
        name=name,
        vendor="amd",
        cores=cores,
        on_chip_bytes=256 * KIB,
        on_chip_source="a compute unit's vector registers",
        warp_width=warp_width,
        max_warps=1024 // warp_width,
        max_grid=FEWER_THAN_2_32_THREADS,
        shared_bytes=shared_bytes,
        grouped=RDNA_GROUPED if warp_width == 32 else GroupedGemmTiles(),
        adapter_tiles=None if warp_width == 32 else AdapterTiles(),  # They spill on RDNA.
        scan=ScanTiles(16, 64, 1, 4, 32, widest=64) if warp_width == 32 else ScanTiles(32, 32, 1, 4, 32),
        decode=DecodeTiles(head_bytes=256) if warp_width == 32 else DecodeTiles(),
    )


def intel_chip(name: str, cores: int, shared_bytes: int = 64 * KIB) -> Chip:
    return Chip(
        name=name,
        vendor="intel",
        cores=cores,
        on_chip_bytes=64 * KIB,
        on_chip_source="a cautious share of a core's registers",
        warp_width=32,
        max_warps=16,
        scan_elements=4096,
        max_grid=FEWER_THAN_2_32_THREADS,
        shared_bytes=shared_bytes,
    )


def describe_nvidia(device: torch.device) -> Chip:
    found = _properties(device)
    capability, shared_bytes = 10 * found.major + found.minor, found.shared_memory_per_block_optin
    return nvidia_chip(found.name, found.multi_processor_count, shared_bytes, capability)


def describe_amd(device: torch.device) -> Chip:
    found = _properties(device)
    return amd_chip(found.name, found.multi_processor_count, found.warp_size)


def describe_intel(device: torch.device) -> Chip:
    found = _properties(device)
    # torch 2.9 does not tell the size of the local memory.
    return intel_chip(found.name, found.gpu_subslice_count, getattr(found, "local_mem_size", 64 * KIB))


def _properties(device: torch.device) -> Any:
    return torch.get_device_module(device.type).get_device_properties(device)


# With the cores of the card that is named. torch counts RDNA's compute units in pairs.
NVIDIA_TARGETS = {
    "sm_70": partial(nvidia_chip, "sm_70", 80, 96 * KIB, 70),  # V100
    "sm_75": partial(nvidia_chip, "sm_75", 40, 64 * KIB, 75),  # T4
    "sm_80": partial(nvidia_chip, "sm_80", 108, 163 * KIB, 80),  # A100
    "sm_86": partial(nvidia_chip, "sm_86", 82, 99 * KIB, 86),  # RTX 3090
    "sm_89": partial(nvidia_chip, "sm_89", 128, 99 * KIB, 89),  # RTX 4090
    "sm_90": partial(nvidia_chip, "sm_90", 132, 227 * KIB, 90),  # H100
    "sm_100": partial(nvidia_chip, "sm_100", 148, 227 * KIB, 100),  # B200
    "sm_120": partial(nvidia_chip, "sm_120", 170, 99 * KIB, 120),  # RTX 5090
}
AMD_TARGETS = {
    "gfx90a": partial(amd_chip, "gfx90a", 110, 64),  # One die of an MI250X
    "gfx942": partial(amd_chip, "gfx942", 304, 64),  # MI300X
    "gfx950": partial(amd_chip, "gfx950", 256, 64, 160 * KIB),  # MI355X
    "gfx1100": partial(amd_chip, "gfx1100", 48, 32),  # RX 7900 XTX
    "gfx1201": partial(amd_chip, "gfx1201", 32, 32),  # RX 9070 XT
}
INTEL_TARGETS = {"pvc": partial(intel_chip, "pvc", 64, 128 * KIB)}  # One stack of a Max 1550
