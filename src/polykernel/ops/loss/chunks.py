"""How many tokens' logits to hold at a time, and how to add up the weight's gradient."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial

from ...hardware import GemmTile
from .layout import Head, HeadNeeds

MIB = 2**20
# With the few vectors beside it, an accelerator's stays within 512 MiB.
DEFAULT_WORKSPACE_BYTES = {"cpu": 128 * MIB, "accelerator": 508 * MIB}
# The machines that have no kernels also have little memory.
FALLBACK_WORKSPACE_BYTES = {"cpu": 64 * MIB, "accelerator": 128 * MIB}
FALLBACK_SHARE = 0.25  # Of the workspace, for the fallback's temporaries.
ROW_ALIGNMENT_BYTES = 128
GEMM_TILE = 128  # GEMMs are fastest on whole tiles of tokens.
# Each chunk rounds a half-precision gradient once more. This many keep its error within twice eager's.
SAFE_ROUNDINGS = 4
# A large head's rows are mostly no token's target and so take more, which spares it a costly fp32 copy.
LARGE_HEAD_ROUNDINGS, LARGE_HEAD_ELEMENTS = 10, 2**25
# Along each side of the GEMM with the epilogue. With less work, its further launches cost more than it saves.
FEWEST_TILES = 4


@dataclass(frozen=True)
class Chunks:
    tokens: int
    stride: int
    """Between rows of logits."""
    group: int | None
    """After this many chunks the weight's gradient moves into an fp32 sum. None if it never does."""
    bounded: bool
    """False if accuracy takes more than the workspace."""
    copies: bool = False
    """Whether gathered or scaled inputs need a buffer of their own."""
    tile: GemmTile | None = None
    """Of the GEMM with the softmax as its epilogue, if that runs."""


def default_workspace(head: Head, falls_back: bool, *, is_frozen: bool = False) -> int:
    defaults = FALLBACK_WORKSPACE_BYTES if falls_back else DEFAULT_WORKSPACE_BYTES
    if head.input.is_cpu:
        return defaults["cpu"]
    # More chunks cost little where no gradient of the weight is summed over them.
    is_frozen = is_frozen or (head.input.requires_grad and not head.linear_weight.requires_grad)
    return defaults["accelerator"] // (1 + (is_frozen and not falls_back))


@lru_cache(maxsize=1024)
def plan_loop(
    shape: tuple[int, ...],
    itemsize: int,
    workspace: int,
    needs: HeadNeeds,
    falls_back: bool,
    tile: GemmTile | None,
    tokens: int,
    *,
    gathers: bool,
) -> Chunks:
    """For a weight of this `shape`. With a `tile`, the epilogue could serve it."""
    classes, hidden = shape
    workspace = int(workspace * (1 - FALLBACK_SHARE)) if falls_back else workspace
    plan = partial(plan_chunks, tokens, hidden, classes, itemsize, workspace, sums_weight=needs.needs_weight)
    copies = gathers and not (needs.needs_input and classes >= hidden)
    if tile is not None:
        scales = copies or (needs.needs_weight and not needs.needs_input)
        chunks = plan(extra=scales * hidden * itemsize + 4 * -(-classes // tile.cols))
        if chunks.tokens >= FEWEST_TILES * tile.rows and classes >= FEWEST_TILES * tile.cols:
            return replace(chunks, copies=scales, tile=tile)
    chunks = plan(extra=copies * hidden * itemsize)
    # The fallback has no padding, since not every device's GEMM can write into strided rows.
    return replace(chunks, copies=copies, stride=classes if falls_back else chunks.stride)


def plan_chunks(
    tokens: int, hidden: int, classes: int, itemsize: int, workspace: int, *, extra: int, sums_weight: bool
) -> Chunks:
    """Chunks of about equal size that fit `workspace`, unless an accurate weight gradient needs more.

    `extra` is the bytes that each token of a chunk needs beside its logits.
    """
    stride = _round_up(classes, ROW_ALIGNMENT_BYTES // itemsize)
    token_bytes = stride * itemsize + extra
    size = _even_share(tokens, max(1, workspace // token_bytes))
    roundings = LARGE_HEAD_ROUNDINGS if classes * hidden > LARGE_HEAD_ELEMENTS else SAFE_ROUNDINGS
    if not sums_weight or itemsize >= 4 or tokens <= roundings * size:
        return Chunks(size, stride, None, bounded=True)
    # Take whichever needs less: fewer and larger chunks, or an fp32 copy of the gradient.
    larger = -(-tokens // SAFE_ROUNDINGS)
    larger = _round_up(larger, GEMM_TILE) if larger > GEMM_TILE else larger
    if (larger - size) * token_bytes < 4 * classes * hidden:
        return Chunks(larger, stride, None, bounded=False)
    return Chunks(size, stride, SAFE_ROUNDINGS, bounded=False)


def _even_share(tokens: int, most: int) -> int:
    if tokens <= most:
        return max(1, tokens)
    unit = GEMM_TILE if most >= GEMM_TILE else 1
    count = -(-tokens // (most // unit * unit))
    return _round_up(-(-tokens // count), unit)


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
