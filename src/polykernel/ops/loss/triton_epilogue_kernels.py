"""The kernels of the softmax as a GEMM's epilogue. Strides arrive in units of VECTOR.

`terms` holds four numbers for each token. Logits in it are not yet scaled.
"""

import triton
import triton.language as tl

from ...runtime.triton_launch import kernel
from ...runtime.triton_math import round_to
from ..gemm.triton_core import gemm, load_linear

TERMS = tl.constexpr(4)
CHOSEN, PIVOT, FACTOR, REMAINDER = (tl.constexpr(place) for place in range(4))
LOG2_E = tl.constexpr(1.4426950408889634)
HIGHEST_POWER = tl.constexpr(64.0)  # Of two. It leaves room for sums above, and for scaled inputs below.
SCANNED = tl.constexpr(256)


@triton.jit
def _load_row(  # type: ignore[no-untyped-def]
    matrix: tl.tensor, start: tl.tensor, col: tl.tensor, HIDDEN: tl.constexpr, COLS: tl.constexpr
):
    """Part of the row that begins at `start`, in fp32, and its columns."""
    cols = col + tl.arange(0, COLS)
    return tl.load(matrix + start + cols, cols < HIDDEN, 0.0).to(tl.float32), cols


@kernel
def target_logits(
    inputs: tl.tensor,
    weight: tl.tensor,
    target: tl.tensor,
    terms: tl.tensor,
    firsts: tl.tensor,
    input_stride: tl.int64,
    weight_stride: tl.int64,
    rows: tl.int32,
    first_token: tl.int32,
    ignore_index: tl.int64,
    CLASSES: tl.constexpr,
    HIDDEN: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Also notes each class's first token. An ignored token's pivot is infinite, which makes its row zero."""
    for index in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        wanted, chosen = tl.load(target + row), tl.full((), float("inf"), tl.float32)
        valid = (wanted >= 0) & (wanted < CLASSES)
        tl.device_assert(valid | (wanted == ignore_index), "target is out of bounds")
        if valid & (wanted != ignore_index):
            total = tl.zeros((COLS,), tl.float32)
            for col in range(0, HIDDEN, COLS):
                x, _ = _load_row(inputs, row * input_stride * VECTOR, col, HIDDEN, COLS)
                w, _ = _load_row(weight, wanted * weight_stride * VECTOR, col, HIDDEN, COLS)
                total = tl.fma(x, w, total)
            chosen = tl.sum(total, 0)
            if firsts is not None:
                tl.atomic_min(firsts + wanted, first_token + index, sem="relaxed")
        tl.store(terms + row * TERMS + CHOSEN, chosen)
        tl.store(terms + row * TERMS + PIVOT, chosen)


@triton.jit
def _raised_rows(terms: tl.tensor, rows: tl.tensor):  # type: ignore[no-untyped-def]
    """The range of rows that holds all whose pivot was raised."""
    low, high = rows, rows * 0
    for start in range(0, rows, SCANNED):
        row = start + tl.arange(0, SCANNED)
        chosen = tl.load(terms + row * TERMS + CHOSEN, row < rows, 0.0)
        raised = tl.load(terms + row * TERMS + PIVOT, row < rows, 0.0) > chosen
        low = tl.minimum(low, tl.min(tl.where(raised, row, rows), 0))
        high = tl.maximum(high, tl.max(tl.where(raised, row + 1, 0), 0))
    return low, high


@triton.jit
def _exponentiate(  # type: ignore[no-untyped-def]
    logits: tl.tensor,
    pivot: tl.tensor,
    rate: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    CLASSES: tl.constexpr,
    RAGGED: tl.constexpr,
):
    """Store a block's exponentials, and give each row's sum and largest logit."""
    if RAGGED:
        logits = tl.where(col + tl.arange(0, logits.shape[1])[None, :] < CLASSES, logits, -float("inf"))
    values = tl.exp2((logits - pivot[:, None]) * rate)
    out.store([row, col], values.to(out.dtype))
    return tl.sum(values, 1), tl.max(logits, 1)


@triton.jit
def _softmax(
    state: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    row: tl.tensor,
    col_tile: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    CLASSES: tl.constexpr = SIZES[0]
    HALF: tl.constexpr = SIZES[1]
    RAGGED: tl.constexpr = CLASSES % HALF != 0
    out, sums, terms, pivots, rows, rate = state
    tokens, col = row + tl.arange(0, left.shape[0]), col_tile * (2 * HALF)
    pivot = tl.load(pivots + tokens * TERMS, tokens < rows, float("inf"))
    total, peak = _exponentiate(left, pivot, rate, out, row, col, CLASSES, RAGGED)
    more, other = _exponentiate(right, pivot, rate, out, row, col + HALF, CLASSES, RAGGED)
    if CLASSES % (2 * HALF) == HALF:  # Only a whole half can lie beyond, which is cheaper to mask.
        inside = col + HALF < CLASSES
        more, other = tl.where(inside, more, 0.0), tl.where(inside, other, -float("inf"))
    tl.store(sums + tl.cast(col_tile, tl.int64) * rows + tokens, total + more, tokens < rows)
    peak = tl.maximum(peak, other)
    tl.atomic_max(terms + tokens * TERMS + PIVOT, peak, (peak - pivot) * rate > HIGHEST_POWER, "relaxed")


@kernel
def exponential_gemm(
    inputs: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    terms: tl.tensor,
    limit: tl.tensor,
    rows: tl.int32,
    first_token: tl.int32,
    retry: tl.int32,
    scale: tl.float32,
    HIDDEN: tl.constexpr,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    """The first launch raises the pivot of a row that overflows. The `retry` does only such rows again."""
    low, high, pivots = rows * 0, tl.minimum(rows, tl.load(limit).to(tl.int32) - first_token), terms + CHOSEN
    if retry != 0:
        low, high = _raised_rows(terms, rows)
        pivots = terms + PIVOT
    row_tiles, state = (
        tl.cdiv(tl.maximum(high - low, 0), ROWS),
        (out, sums, terms, pivots, rows, scale * LOG2_E),
    )
    gemm(
        load_linear, (inputs, weight), _softmax, state, (CLASSES, COLS // 2),
        low, row_tiles, (CLASSES + COLS - 1) // COLS, HIDDEN, ROWS, COLS, DEPTH, 0, PROGRAMS,
    )  # fmt: skip


@triton.jit
def _sum_of_others(
    row_sums: tl.tensor,
    rows: tl.tensor,
    values: tl.tensor,
    wanted: tl.tensor,
    CLASSES: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Of all exponentials but the target's. Subtracting that one would cancel for a confident token."""
    TILES: tl.constexpr = (CLASSES + TILE - 1) // TILE
    cols = wanted // TILE * TILE + tl.arange(0, TILE)
    total = tl.load(values + cols, (cols < CLASSES) & (cols != wanted), 0.0).to(tl.float32)
    for start in range(0, TILES, TILE):
        tiles = tl.cast(start + tl.arange(0, TILE), tl.int64)
        total += tl.load(row_sums + tiles * rows, (tiles < TILES) & (tiles != wanted // TILE), 0.0)
    return tl.sum(total, 0)


@kernel
def normalise(
    inputs: tl.tensor,
    scaled: tl.tensor,
    exponentials: tl.tensor,
    target: tl.tensor,
    class_weight: tl.tensor,
    sums: tl.tensor,
    terms: tl.tensor,
    firsts: tl.tensor,
    losses: tl.tensor,
    d_losses: tl.tensor,
    input_stride: tl.int64,
    scaled_stride: tl.int64,
    exponential_stride: tl.int64,
    rows: tl.int32,
    d_loss_stride: tl.int64,
    first_token: tl.int32,
    ignore_index: tl.int64,
    scale: tl.float32,
    CLASSES: tl.constexpr,
    TILE: tl.constexpr,
    HIDDEN: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Each token's loss and, with `firsts`, its factor, remainder, scaled input and the target's entry."""
    for index in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        wanted, values = tl.load(target + row), exponentials + row * exponential_stride * VECTOR
        loss = tl.zeros((), tl.float32)
        factor, remainder = loss, loss
        if (wanted >= 0) & (wanted < CLASSES) & (wanted != ignore_index):
            gap = (tl.load(terms + row * TERMS + PIVOT) - tl.load(terms + row * TERMS + CHOSEN)) * scale
            others = _sum_of_others(sums + row, rows, values, wanted, CLASSES, TILE)
            total = others + tl.exp(-gap)
            total = tl.where(total < 1.0, 1.0, total)  # The pivot's term, should vast logits round it away.
            share = tl.full((), 1.0, tl.float32)
            if class_weight is not None:
                share = tl.load(class_weight + wanted)
            loss = share * (tl.log(total) + gap)
            if firsts is not None:
                factor = tl.div_rn(share * scale * tl.load(d_losses + row * d_loss_stride), total)
                entry = -round_to(others, exponentials)
                if (tl.load(firsts + wanted) == first_token + index) | (entry == 0):
                    remainder, entry = -others * factor, tl.zeros((), tl.float32)
                else:
                    factor *= tl.div_rn(-others, entry)  # The small terms take the entry's rounding error.
                tl.store(values + wanted, entry.to(exponentials.dtype.element_ty))
        tl.store(losses + row, loss)
        tl.store(terms + row * TERMS + FACTOR, factor)
        tl.store(terms + row * TERMS + REMAINDER, remainder)
        if scaled is not None:
            for col in range(0, HIDDEN, COLS):
                x, cols = _load_row(inputs, row * input_stride * VECTOR, col, HIDDEN, COLS)
                out = scaled + row * scaled_stride * VECTOR + cols
                tl.store(out, (x * factor).to(scaled.dtype.element_ty), cols < HIDDEN)


@kernel
def finish(
    gradient: tl.tensor,
    source: tl.tensor,
    kept: tl.tensor,
    target: tl.tensor,
    terms: tl.tensor,
    gradient_stride: tl.int64,
    source_stride: tl.int64,
    rows: tl.int32,
    OF_WEIGHT: tl.constexpr,
    HIDDEN: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Add each token's remainder times its row of `source`. The input's gradient first takes the factor."""
    for index in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        wanted, remainder = tl.load(target + row), tl.load(terms + row * TERMS + REMAINDER)
        if OF_WEIGHT:
            into, out_of, factor, changes = wanted, row, 1.0, remainder != 0
            if kept is not None:
                out_of = tl.load(kept + row)
        else:
            into, out_of, factor, changes = row, wanted, tl.load(terms + row * TERMS + FACTOR), True
        if changes:
            for col in range(0, HIDDEN, COLS):
                value, cols = _load_row(gradient, into * gradient_stride * VECTOR, col, HIDDEN, COLS)
                value *= factor
                if remainder != 0:  # An ignored token's target is no row at all.
                    term, _ = _load_row(source, out_of * source_stride * VECTOR, col, HIDDEN, COLS)
                    value = tl.fma(term, remainder, value)
                out = gradient + into * gradient_stride * VECTOR + cols
                tl.store(out, value.to(gradient.dtype.element_ty), cols < HIDDEN)
