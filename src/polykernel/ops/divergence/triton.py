"""A program walks along one token's two rows of logits: for their sums, the divergence, and its gradient."""

import math

import triton
import triton.language as tl

from ...hardware import describe, plan_grid, plan_scan
from ...runtime.plan import VECTOR_BYTES, Buffer, Plan
from ...runtime.triton_launch import kernel, launch
from ...runtime.triton_tiles import own_tiles
from .._plans import planned
from ..loss.layout import Tokens
from ..loss.triton_kernels import block_columns, exp, measure, transform
from .layout import Mixture

LIVE_COPIES, DEPTH, WARPS = 8, 2, 8


@planned
def divergence(
    plan: Plan, mixture: Mixture, logits: Buffer, teacher: Buffer, writes: bool, tokens: Tokens[Buffer]
) -> None:
    """Their rows have one stride, in whole vectors. If it `writes`, the logits become their gradient."""
    chip, (rows, width), beta = describe(plan.device), logits.shape, mixture.beta
    vector, itemsize = VECTOR_BYTES // logits.dtype.itemsize, logits.dtype.itemsize
    tile = plan_scan(
        chip, width=width, element_bytes=itemsize, live_copies=LIVE_COPIES, depth=DEPTH, warps=WARPS
    )
    shares = (math.log1p(-beta), math.log(beta)) if 0 < beta < 1 else (0.0, 0.0)
    launch(
        plan,
        token_divergences,
        grid=plan_grid(chip, rows),
        tile=tile,
        pointers=[logits, teacher, tokens.target, tokens.d_losses, tokens.losses, tokens.entropies],
        scalars=[logits.strides[0] // vector, rows, *mixture, *shares],
        flush_subnormals=True,
        KIND="forward" if beta == 0 else "reverse" if beta == 1 else "mixed",
        WRITES=writes,
        WIDTH=width,
        PADDED=-(-width // vector) * vector,
        CAPPED=mixture.softcap != 0,
        TEACHER_CAPPED=mixture.teacher_softcap != 0,
        DEPTH=tile.rows,
        LANES=tile.cols,
        VECTOR=vector,
        LOOPS=chip.caps_grid or rows > chip.most_programs,
    )


@triton.jit
def _log_probs(  # type: ignore[no-untyped-def]
    row: tl.tensor,
    cols: tl.tensor,
    peak: tl.tensor,
    log_total: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    CAPPED: tl.constexpr,
):
    """They are -inf beyond the row. With the cap's slope."""
    z, slope = transform(tl.load(row + cols, cols < PADDED, 0.0), scale, softcap, True, CAPPED)
    return tl.where(cols < WIDTH, z - peak - log_total, -float("inf")), slope


@triton.jit
def _terms(log_p: tl.tensor, other: tl.tensor) -> tl.tensor:
    """A masked class adds nothing, not 0 * -inf."""
    return tl.where(log_p == -float("inf"), 0.0, exp(log_p) * (log_p - other))


@triton.jit
def _log_mixture(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second) + tl.log(1.0 + exp(-tl.abs(first - second)))


@kernel
def token_divergences(
    logits: tl.tensor,
    teacher: tl.tensor,
    target: tl.tensor,
    factor: tl.tensor,
    losses: tl.tensor,
    entropies: tl.tensor,
    stride: tl.int64,
    rows: tl.int64,
    beta: tl.float32,
    scale: tl.float32,
    softcap: tl.float32,
    teacher_scale: tl.float32,
    teacher_softcap: tl.float32,
    log_share: tl.float32,
    log_teacher_share: tl.float32,
    KIND: tl.constexpr,
    WRITES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    CAPPED: tl.constexpr,
    TEACHER_CAPPED: tl.constexpr,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """p is the student's distribution, and q the teacher's. Forward KL's gradient needs no third pass."""
    first, end, step = own_tiles(rows, LOOPS)
    for index in range(first, end, step):
        row = tl.cast(index, tl.int64)
        ours, theirs = logits + row * stride * VECTOR, teacher + row * stride * VECTOR
        is_kept, level = tl.load(target + row) == 0, tl.load(factor) * scale
        # fmt: off
        peak, total, moment, _weights, _heights, _place, _pairs = measure(
            ours, None, 0.0, scale, softcap, WIDTH, PADDED, False, True, CAPPED, DEPTH, LANES)
        their_peak, their_total, _moment, _weights, _heights, _place, _pairs = measure(
            theirs, None, 0.0, teacher_scale, teacher_softcap,
            WIDTH, PADDED, False, True, TEACHER_CAPPED, DEPTH, LANES)
        log_total, their_log_total = tl.log(total), tl.log(their_total)
        of_p, of_q = tl.zeros((DEPTH, LANES), tl.float32), tl.zeros((DEPTH, LANES), tl.float32)
        for start in range(0, WIDTH, DEPTH * LANES):
            cols = start + block_columns(DEPTH, LANES)
            log_p, slope = _log_probs(ours, cols, peak, log_total, scale, softcap, WIDTH, PADDED, CAPPED)
            log_q, _slope = _log_probs(theirs, cols, their_peak, their_log_total, teacher_scale,
                                       teacher_softcap, WIDTH, PADDED, TEACHER_CAPPED)
            if KIND == "forward":
                of_q += _terms(log_q, log_p)
                if WRITES:
                    dz = tl.where(is_kept, (exp(log_p) - exp(log_q)) * (level * slope), 0.0)
                    tl.store(ours + cols, dz.to(ours.dtype.element_ty), cols < PADDED)
            elif KIND == "reverse":
                of_p += _terms(log_p, log_q)
            else:
                log_m = _log_mixture(log_p + log_share, log_q + log_teacher_share)
                of_p += _terms(log_p, log_m)
                of_q += _terms(log_q, log_m)
        own, loss = tl.sum(tl.sum(of_p, 0), 0), tl.sum(tl.sum(of_q, 0), 0)
        if KIND == "mixed":
            loss, level = beta * loss + (1.0 - beta) * own, (1.0 - beta) * level
        else:
            loss += own
        tl.store(losses + row, tl.where(is_kept, loss, 0.0))
        tl.store(entropies + row, tl.where(is_kept, log_total - moment / total, 0.0))
        if WRITES and KIND != "forward":
            for start in range(0, WIDTH, DEPTH * LANES):
                cols = start + block_columns(DEPTH, LANES)
                log_p, slope = _log_probs(ours, cols, peak, log_total, scale, softcap, WIDTH, PADDED, CAPPED)
                other, _slope = _log_probs(theirs, cols, their_peak, their_log_total, teacher_scale,
                                           teacher_softcap, WIDTH, PADDED, TEACHER_CAPPED)
                if KIND == "mixed":
                    other = _log_mixture(log_p + log_share, other + log_teacher_share)
                dz = tl.where(is_kept, _terms(log_p, other + own) * (level * slope), 0.0)
                tl.store(ours + cols, dz.to(ours.dtype.element_ty), cols < PADDED)
        # fmt: on
