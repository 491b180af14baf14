"""The loss kernels. A program walks along one row of logits, in blocks of DEPTH x LANES.

Each lane keeps its own running maximum and sums, so threads exchange nothing until the row ends.
"""

import triton
import triton.language as tl

from ...runtime.triton_launch import kernel
from ...runtime.triton_math import branchless_tanh, divide
from ...runtime.triton_tiles import own_tiles

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)  # Unlike -inf, it can be subtracted from a masked logit.
VANISHED = tl.constexpr(-200.0)  # exp() of this is zero, and zero times this is not NaN.
NO_COLUMN = tl.constexpr(2**31 - 1)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)


@triton.jit
def transform(  # type: ignore[no-untyped-def]
    logit: tl.tensor, scale: tl.tensor, softcap: tl.tensor, SCALED: tl.constexpr, CAPPED: tl.constexpr
):
    """What the softmax sees, and the cap's slope."""
    z, slope = logit.to(tl.float32), 1.0
    if SCALED:
        z *= scale
    if CAPPED:
        unit = branchless_tanh(z * divide(1.0, softcap))
        z, slope = unit * softcap, tl.fma(-unit, unit, 1.0)
    return z, slope


@triton.jit
def block_columns(DEPTH: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    return tl.arange(0, DEPTH)[:, None] * LANES + tl.arange(0, LANES)[None, :]


@triton.jit
def measure(  # type: ignore[no-untyped-def]
    logits: tl.tensor,
    weight: tl.tensor,
    pivot: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    SMOOTHED: tl.constexpr,
    SCALED: tl.constexpr,
    CAPPED: tl.constexpr,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
):
    """One pass. The compiler drops whichever results the caller does not use.

    They are max(z), sum(e) for e = exp(z - max), sum(e * (z - max)), sum(weight), sum(weight * (z - pivot)),
    the first largest logit's column, and sum(e * e).
    """
    peaks, tops = tl.full((LANES,), LOWEST, tl.float32), tl.full((LANES,), -float("inf"), tl.float32)
    totals, moments = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    weights, heights = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    places, pairs = tl.arange(0, LANES), tl.zeros((LANES,), tl.float32)
    for start in range(0, WIDTH, DEPTH * LANES):
        cols = start + block_columns(DEPTH, LANES)
        logit = tl.load(logits + cols, cols < PADDED, -float("inf")).to(tl.float32)
        if PADDED != WIDTH:
            logit = tl.where(cols < WIDTH, logit, -float("inf"))
        z, _ = transform(logit, scale, softcap, SCALED, CAPPED)
        if CAPPED:
            z = tl.where(cols < WIDTH, z, -float("inf"))
        raised = tl.maximum(peaks, tl.max(z, 0))
        drop, below = peaks - raised, z - raised[None, :]
        shrink, terms = exp(drop), exp(below)
        moments = shrink * tl.fma(tl.maximum(drop, VANISHED), totals, moments)
        moments += tl.sum(terms * tl.maximum(below, VANISHED), 0)
        peaks, totals = raised, tl.fma(totals, shrink, tl.sum(terms, 0))
        pairs = tl.fma(pairs, shrink * shrink, tl.sum(terms * terms, 0))
        height = tl.where(cols < WIDTH, z - pivot, 0.0)
        if SMOOTHED and weight is not None:
            class_weight = tl.load(weight + cols, cols < WIDTH, 0.0)
            weights += tl.sum(class_weight, 0)
            height *= class_weight
        heights += tl.sum(height, 0)
        key = tl.where(logit == logit, logit, float("inf"))  # As in argmax, NaN wins.
        top = tl.max(key, 0)
        places = tl.where(top > tops, tl.min(tl.where(key == top[None, :], cols, NO_COLUMN), 0), places)
        tops = tl.maximum(tops, top)
    peak = tl.max(peaks, 0)
    drop = peaks - peak
    shrink = exp(drop)
    moment = tl.sum(shrink * tl.fma(tl.maximum(drop, VANISHED), totals, moments), 0)
    weight_sum = tl.full((), WIDTH, tl.float32)
    if weight is not None:
        weight_sum = tl.sum(weights, 0)
    place = tl.min(tl.where(tops == tl.max(tops, 0), places, NO_COLUMN), 0)
    paired = tl.sum(pairs * shrink * shrink, 0)
    return peak, tl.sum(totals * shrink, 0), moment, weight_sum, tl.sum(heights, 0), place, paired


@kernel
def token_losses(
    logits: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    losses: tl.tensor,
    squares: tl.tensor,
    entropies: tl.tensor,
    predictions: tl.tensor,
    statistics: tl.tensor,
    means: tl.tensor,
    collisions: tl.tensor,
    d_losses: tl.tensor,
    d_squares: tl.tensor,
    d_entropies: tl.tensor,
    gradient: tl.tensor,
    logits_stride: tl.int64,
    gradient_stride: tl.int64,
    d_loss_stride: tl.int64,
    d_square_stride: tl.int64,
    d_entropy_stride: tl.int64,
    rows: tl.int64,
    ignore_index: tl.int64,
    smoothing: tl.float32,
    scale: tl.float32,
    softcap: tl.float32,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    SMOOTHED: tl.constexpr,
    SCALED: tl.constexpr,
    CAPPED: tl.constexpr,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """`layout.Tokens` describes the arguments. The first two strides are in units of VECTOR."""
    BLOCK: tl.constexpr = DEPTH * LANES
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    first, end, step = own_tiles(rows, LOOPS)
    for index in range(first, end, step):
        row = tl.cast(index, tl.int64)
        source, wanted = logits + row * logits_stride * VECTOR, tl.load(target + row)
        valid = (wanted >= 0) & (wanted < WIDTH)
        tl.device_assert(valid | (wanted == ignore_index), "target is out of bounds")
        if valid & (wanted != ignore_index):
            chosen_weight = _read(weight, wanted, 1.0)
            own, spread = (1.0 - smoothing) * chosen_weight, smoothing * (1.0 / WIDTH)
            chosen, chosen_slope = transform(tl.load(source + wanted), scale, softcap, SCALED, CAPPED)
            if losses is not None:
                # Summed about a logit of the row, smoothing loses no digits to an offset that all share.
                pivot = tl.where(chosen > -float("inf"), chosen, 0.0)
                peak, total, moment, weight_sum, height, place, paired = measure(
                    source, weight, pivot, scale, softcap,
                    WIDTH, PADDED, SMOOTHED, SCALED, CAPPED, DEPTH, LANES
                )  # fmt: skip
            else:
                peak, total = tl.load(statistics + 3 * row), tl.load(statistics + 3 * row + 1)
                weight_sum = tl.load(statistics + 3 * row + 2)
            log_total = tl.log(total)
            if losses is not None:
                loss = own * (peak - chosen + log_total)
                if SMOOTHED:
                    loss += spread * tl.fma(weight_sum, peak - pivot + log_total, -height)
                tl.store(losses + row, loss)
                _record(squares, row, (peak + log_total) * (peak + log_total))
                _record(entropies, row, log_total - moment / total)
                _record(predictions, row, place)
                _record(means, row, tl.fma(height, 1.0 / WIDTH, pivot))
                _record(collisions, row, paired / (total * total))
                _record(statistics, 3 * row, peak)
                _record(statistics, 3 * row + 1, total)
                _record(statistics, 3 * row + 2, weight_sum)
            if gradient is not None:
                # dz = exp(z - peak) * (level + tilt * (z - peak)) - spread * weight - own at the target.
                d_loss = _read(d_losses, row * d_loss_stride, 0.0) * scale
                own, spread = own * d_loss, spread * d_loss
                level = own
                if SMOOTHED:
                    level += spread * weight_sum
                if d_squares is not None:
                    level += 2.0 * scale * (peak + log_total) * tl.load(d_squares + row * d_square_stride)
                level = divide(level, total)
                tilt = -scale * _read(d_entropies, row * d_entropy_stride, 0.0) / total
                if d_entropies is not None:
                    level -= tilt * moment / total
                out = gradient + row * gradient_stride * VECTOR
                tl.debug_barrier()  # Every thread has read the target's logit before one overwrites it.
                # From the end, which the first pass has left in the cache, and making room there as it goes.
                for block in range(BLOCKS):
                    cols = (BLOCKS - 1 - block) * BLOCK + block_columns(DEPTH, LANES)
                    logit = tl.load(source + cols, cols < PADDED, eviction_policy="evict_first")
                    z, slope = transform(logit, scale, softcap, SCALED, CAPPED)
                    dz = _softmax_term(z - peak, level, tilt, d_entropies)
                    if SMOOTHED and weight is not None:
                        dz -= spread * tl.load(weight + cols, cols < WIDTH, 0.0)
                    elif SMOOTHED:
                        dz -= spread
                    _write(out, cols, dz * slope, PADDED)
                # Looking for the target in the loop would nearly double its instructions.
                tl.debug_barrier()
                last = _softmax_term(chosen - peak, level, tilt, d_entropies) - spread * chosen_weight - own
                tl.store(out + wanted, (last * chosen_slope).to(out.dtype.element_ty))
        else:
            _record(losses, row, 0.0)
            _record(squares, row, 0.0)
            _record(entropies, row, 0.0)
            _record(predictions, row, -1)
            _record(means, row, 0.0)
            _record(collisions, row, 0.0)
            if losses is not None:
                for field in tl.static_range(3):
                    _record(statistics, 3 * row + field, 0.0)
            if gradient is not None:
                for start in range(0, WIDTH, BLOCK):
                    zeros = tl.zeros((DEPTH, LANES), tl.float32)
                    _write(
                        gradient + row * gradient_stride * VECTOR,
                        start + block_columns(DEPTH, LANES),
                        zeros,
                        PADDED,
                    )


@triton.jit
def _softmax_term(below: tl.tensor, level: tl.tensor, tilt: tl.tensor, d_entropies: tl.tensor) -> tl.tensor:
    if d_entropies is not None:
        term = exp(below) * tl.fma(tl.maximum(below, VANISHED), tilt, level)
    else:
        term = exp(below) * level
    return term


@triton.jit
def _record(values: tl.tensor, index: tl.tensor, value: tl.tensor) -> None:
    if values is not None:
        tl.store(values + index, value)


@triton.jit
def _read(values: tl.tensor, index: tl.tensor, absent: tl.constexpr) -> tl.tensor:
    value = tl.full((), absent, tl.float32)
    if values is not None:
        value = tl.load(values + index)
    return value


@triton.jit
def _write(row: tl.tensor, cols: tl.tensor, value: tl.tensor, PADDED: tl.constexpr) -> None:
    tl.store(row + cols, value.to(row.dtype.element_ty), cols < PADDED, eviction_policy="evict_first")


@kernel
def rescale_in_place(
    values: tl.tensor,
    factor: tl.tensor,
    count: tl.int64,
    tiles: tl.int32,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """`count` is in units of VECTOR."""
    number = tl.load(factor)
    if number != 1.0:
        for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
            start = tl.cast(tile, tl.int64) * (COLS // VECTOR)
            inside = (
                tl.arange(0, COLS) < tl.cast(tl.minimum(count - start, COLS // VECTOR), tl.int32) * VECTOR
            )
            places = values + start * VECTOR + tl.arange(0, COLS)
            tl.store(
                places, (tl.load(places, inside).to(tl.float32) * number).to(values.dtype.element_ty), inside
            )
