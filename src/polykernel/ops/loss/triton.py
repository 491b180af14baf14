"""Plans for the Triton loss kernels."""

from ...hardware import describe, plan_grid, plan_scan, plan_stream
from ...runtime.plan import VECTOR_BYTES, Buffer, Plan, vector_width
from ...runtime.triton_launch import launch
from . import triton_kernels
from .rows import RowCall

# Every option keeps more values alive, so a kernel with any holds half as much.
LIVE_COPIES, LIVE_COPIES_WITH_OPTIONS = 2, 4
DEPTH, DEPTH_WITH_OPTIONS = 8, 4
WARPS = 8
TWO_PASS_WARPS = 32  # Few rows at a time, so that the second pass finds its row still in the cache.
RESCALING_PROGRAMS_PER_CORE = 32


def token_losses(plan: Plan, call: RowCall, rows: int, width: int) -> None:
    chip, formula, logits, tokens = describe(plan.device), call.formula, call.logits.buffer, call.tokens
    target, d_losses, d_squares, d_entropies, *outputs = tokens
    strides = [call.logits.stride, call.gradient.stride if call.gradient else 0]
    widest = VECTOR_BYTES // logits.dtype.itemsize
    padded = min(width + call.padding, -(-width // widest) * widest)
    vector = vector_width([logits], [padded, *strides])
    ragged = padded != width or vector < widest
    options = ragged or formula.smoothing or formula.softcap or tokens.entropies or tokens.predictions
    # Several options at once need more registers than each thread of so many warps can have.
    crowded = sum(map(bool, (formula.smoothing, formula.softcap, tokens.entropies, tokens.predictions))) > 1
    tile = plan_scan(
        chip,
        width=width,
        element_bytes=logits.dtype.itemsize,
        live_copies=LIVE_COPIES_WITH_OPTIONS if options else LIVE_COPIES,
        depth=DEPTH_WITH_OPTIONS // (1 + crowded) if options else DEPTH,
        # A policy's scores and its reference's must sum in one order, though only one has a gradient.
        warps=TWO_PASS_WARPS // (1 + crowded) if tokens.means or (tokens.losses and call.gradient) else WARPS,
    )
    gradient = call.gradient and call.gradient.buffer
    launch(
        plan,
        triton_kernels.token_losses,
        grid=plan_grid(chip, rows),
        tile=tile,
        pointers=[logits, target, call.weight, *outputs, d_losses, d_squares, d_entropies, gradient],
        scalars=[*(stride // vector for stride in strides), *call.upstream_strides, rows, *formula],
        flush_subnormals=True,
        asserts=True,
        WIDTH=width,
        PADDED=padded,
        SMOOTHED=formula.smoothing != 0,
        SCALED=formula.scale != 1,
        CAPPED=formula.softcap != 0,
        DEPTH=tile.rows,
        LANES=tile.cols,
        VECTOR=vector,
        LOOPS=chip.caps_grid or rows > chip.most_programs,
    )


def rescale(plan: Plan, values: Buffer, factor: Buffer) -> None:
    chip, itemsize = describe(plan.device), values.dtype.itemsize
    tile = plan_stream(
        chip, width=None, row_stride=0, element_bytes=itemsize, live_copies=2, thread_elements=16
    )
    tiles, vector = tile.count(1, values.numel), vector_width([values], [values.shape[-1]])
    launch(
        plan,
        triton_kernels.rescale_in_place,
        grid=plan_grid(chip, tiles, per_core=RESCALING_PROGRAMS_PER_CORE),
        tile=tile,
        pointers=[values, factor],
        scalars=[values.numel // vector, tiles],
        VECTOR=vector,
    )
