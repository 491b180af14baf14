"""GEMMs of our own, outside autograd, for the chips and sizes at which they beat torch's.

Each function gives None for any other call.
"""

from collections.abc import Sequence
from math import ceil

import torch
from torch import Tensor, distributed

from ...hardware import GemmTile, describe, plan_gemm
from ...runtime import backends
from ...runtime.plan import VECTOR_BYTES
from .._context import backend_for, runs_directly
from .._plans import kernels_for, new_cache
from ..activation.gating import Gating

# They gain by the passes over their results that they save, and lose some tens of microseconds on the host.
LEAST_FACTORS, LEAST_SUMS = 2**26, 3 * 2**22  # Elements.
MOST_GATED_TERMS = 2048  # With more, what cuBLAS gains in the product outweighs that pass.
LEAST_SHARE = 0.9  # Of the cores that are busy, on average over the waves of tiles.
FARTHEST = 2**40  # TMA's largest stride, in bytes.
_TILES = new_cache()


def gemm_tile(device: torch.device) -> GemmTile | None:
    """The tile of a chip that Triton serves and that can run the core."""
    if backends.kernel_backend(device) != "triton":
        return None
    from ..._compat.compiled_kernels import is_known_version

    chip = describe(device)
    fits = chip.gemm_tile is not None and plan_gemm(chip.gemm_tile).on_chip_bytes <= chip.on_chip_bytes
    return chip.gemm_tile if fits and is_known_version() else None


def gated(gating: Gating, x: Tensor, gate: Tensor, up: Tensor, *, keeps: bool) -> Sequence[Tensor] | None:
    """`gating(x @ gate.T, x @ up.T)`, and if it `keeps` them those two factors."""
    height, terms = gate.shape
    if terms > MOST_GATED_TERMS or not _gains(x, x.numel() // terms, 2 * height, LEAST_FACTORS):
        return None
    if x.shape[-1] != terms or up.shape != gate.shape or not _are_plain((x, gate, up)):
        return None
    distance = up.data_ptr() - gate.data_ptr()
    if height * x.itemsize % VECTOR_BYTES or not gate.nbytes <= abs(distance) < FARTHEST:
        return None
    first, second = (gate, up) if distance > 0 else (up, gate)
    kernels = kernels_for(__package__, x.device)
    product, *factors = kernels.gated(gating.formula.function, x, first, second, distance < 0, keeps)
    return product, *(factors if distance > 0 else factors[::-1])


def summed(lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> Tensor | None:
    """The sum of two or three products of matrices, which is rounded once."""
    first = lefts[0]
    if len(lefts) not in (2, 3) or not _gains(first, first.shape[0], rights[0].shape[1], LEAST_SUMS):
        return None
    if not _are_plain((*lefts, *rights)):
        return None
    return kernels_for(__package__, first.device).summed(lefts, rights)  # type: ignore[no-any-return]


def _gains(x: Tensor, rows: int, cols: int, least: int) -> bool:
    if rows * cols < least:
        return False
    # Each core has fixed tiles, which would wait while a collective's kernel holds that core.
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        return False
    if (key := (backends.forced, x.device, x.dtype)) not in _TILES:
        is_served = x.dtype is torch.bfloat16 and backend_for(*key[:2], key[2:]) == "triton"
        _TILES[key] = gemm_tile(x.device) if is_served else None
    if (tile := _TILES[key]) is None:
        return False
    cores = describe(x.device).cores
    waves = ceil(ceil(rows / tile.rows) * ceil(cols / tile.cols) / cores)
    return bool(rows * cols >= LEAST_SHARE * waves * cores * tile.rows * tile.cols)


def _are_plain(matrices: Sequence[Tensor]) -> bool:
    """Whether they are alike, and TMA can read their rows."""
    first = matrices[0]
    return runs_directly(matrices) and all(
        (each.dtype is first.dtype and each.device == first.device and each.is_contiguous() and each.numel())
        and not (each.data_ptr() | each.shape[-1] * each.itemsize) % VECTOR_BYTES
        for each in matrices
    )
