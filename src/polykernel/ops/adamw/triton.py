"""Each kernel takes all tensors. It reaches one by its distance from the first, which carries their dtype."""

from typing import Any

import triton
import triton.language as tl

from ..._compat.compiled_kernels import takes_option
from ...hardware import describe, plan_grid, plan_stream
from ...runtime.plan import VECTOR_BYTES, Buffer, Plan, Scalar
from ...runtime.triton_launch import kernel, launch
from ...runtime.triton_tiles import own_tiles
from .table import CHUNK, Table

LIVE_COPIES = 12


def run(plan: Plan, table: Table, scale: Buffer | None, stochastic: bool, scalars: list[Scalar]) -> None:
    amsgrad = len(table.buffers) == 5 * table.width
    # Half precision rounds away the two bits that a quick root and division lose. Before Triton 3.6 that root
    # flushes subnormal numbers.
    is_quick = table.buffers[0].dtype.itemsize == 2 and describe(plan.device).has_slow_roots
    is_quick = is_quick and takes_option("enable_reflect_ftz")
    _launch(plan, adamw, table, scale, scalars, AMSGRAD=amsgrad, STOCHASTIC=stochastic, QUICK=is_quick)


def run_squares(plan: Plan, table: Table, sums: Buffer) -> None:
    _launch(plan, chunk_squares, table, sums, [])


def _launch(
    plan: Plan, kernel: object, table: Table, other: Buffer | None, scalars: list[Scalar], **flags: Any
) -> None:
    chip = describe(plan.device)
    tile = plan_stream(
        chip, width=None, row_stride=0, element_bytes=2, live_copies=LIVE_COPIES, thread_elements=8
    )
    first, is_aligned = table.buffers[0], all(buffer.aligned for buffer in table.buffers)
    launch(
        plan,
        kernel,
        grid=plan_grid(chip, table.chunks),
        tile=tile,
        pointers=[first, table.rows, other],
        scalars=[table.width, (table.width - 1).bit_length(), table.chunks, *scalars],
        CHUNK=CHUNK,
        COLS=min(tile.cols, CHUNK),
        VECTOR=VECTOR_BYTES // first.dtype.itemsize if is_aligned else 1,
        **flags,
    )


@kernel
def chunk_squares(
    base: tl.tensor,
    table: tl.tensor,
    sums: tl.tensor,
    count: tl.int32,
    halvings: tl.int32,
    chunks: tl.int32,
    CHUNK: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    first, end, step = own_tiles(chunks, LOOPS)
    for chunk in range(first, end, step):
        index, start, left = _found(table, count, halvings, chunk, CHUNK)
        values, body = _located(base, table + 2 * count, index, VECTOR) + start, left // VECTOR * VECTOR
        totals = tl.zeros((COLS,), tl.float32)
        for col in range(0, body, COLS):
            cols = col + tl.arange(0, COLS)
            x = tl.load(values + cols, cols < body, 0.0).to(tl.float32)
            totals = tl.fma(x, x, totals)
        total = tl.sum(totals)
        if body < left:
            last = body + tl.arange(0, 8)
            rest = tl.load(values + last, last < left, 0.0).to(tl.float32)
            total += tl.sum(rest * rest)
        tl.store(sums + chunk, total)


@kernel
def adamw(
    base: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    count: tl.int32,
    halvings: tl.int32,
    chunks: tl.int32,
    seed: tl.int32,
    decay: tl.float32,
    beta1: tl.float32,
    grad_weight: tl.float32,
    beta2: tl.float32,
    square_weight: tl.float32,
    correction: tl.float32,
    eps: tl.float32,
    step_size: tl.float32,
    AMSGRAD: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    QUICK: tl.constexpr,
    CHUNK: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    scale = 1.0
    if scales is not None:
        scale = tl.load(scales)
    first, end, step = own_tiles(chunks, LOOPS)
    for chunk in range(first, end, step):
        index, start, left = _found(table, count, halvings, chunk, CHUNK)
        addresses, body = table + 2 * count, left // VECTOR * VECTOR
        param = _located(base, addresses, index, VECTOR) + start
        grad = _located(base, addresses, count + index, VECTOR) + start
        mean = _located(base, addresses, 2 * count + index, VECTOR) + start
        square = _located(base, addresses, 3 * count + index, VECTOR) + start
        largest = _located(base, addresses, (4 if AMSGRAD else 3) * count + index, VECTOR) + start
        number = tl.cast(tl.cast(chunk, tl.int64) * CHUNK + seed, tl.int32)
        for col in range(0, body, COLS):
            cols = col + tl.arange(0, COLS)
            _update(
                param, grad, mean, square, largest, cols, cols < body, scale, number, decay, beta1,
                grad_weight, beta2, square_weight, correction, eps, step_size, AMSGRAD, STOCHASTIC, QUICK,
            )  # fmt: skip
        if body < left:  # The last few go alone, so that the rest keep their 128-bit accesses.
            last = body + tl.arange(0, 8)
            _update(
                param, grad, mean, square, largest, last, last < left, scale, number, decay, beta1,
                grad_weight, beta2, square_weight, correction, eps, step_size, AMSGRAD, STOCHASTIC, QUICK,
            )  # fmt: skip


@triton.jit
def _found(table: tl.tensor, count: tl.tensor, halvings: tl.tensor, chunk: tl.tensor, CHUNK: tl.constexpr):  # type: ignore[no-untyped-def]
    """The chunk's tensor, by a binary search, its start in that, and its length."""
    low, high = count * 0, count
    for _ in range(halvings):
        middle = (low + high) // 2
        is_before = tl.load(table + middle) <= chunk
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    start = (chunk - tl.load(table + low)) * CHUNK
    return low, start, tl.cast(tl.minimum(tl.load(table + count + low) - start, CHUNK), tl.int32)


@triton.jit
def _located(base: tl.tensor, addresses: tl.tensor, index: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    UNIT: tl.constexpr = VECTOR * base.dtype.element_ty.primitive_bitwidth // 8
    return base + (tl.load(addresses + index) - tl.load(addresses)) // UNIT * VECTOR


@triton.jit
def _update(
    param: tl.tensor, grads: tl.tensor, means: tl.tensor, squares: tl.tensor, largest: tl.tensor,
    cols: tl.tensor, mask: tl.tensor, scale: tl.tensor, number: tl.tensor, decay: tl.tensor, beta1: tl.tensor,
    grad_weight: tl.tensor, beta2: tl.tensor, square_weight: tl.tensor, correction: tl.tensor, eps: tl.tensor,
    step_size: tl.tensor, AMSGRAD: tl.constexpr, STOCHASTIC: tl.constexpr, QUICK: tl.constexpr,
) -> None:  # fmt: skip
    value, grad = (
        tl.load(param + cols, mask, 0.0).to(tl.float32),
        tl.load(grads + cols, mask, 0.0).to(tl.float32) * scale,
    )
    mean = tl.fma(tl.load(means + cols, mask, 0.0).to(tl.float32), beta1, grad * grad_weight)
    square = tl.fma(tl.load(squares + cols, mask, 0.0).to(tl.float32), beta2, grad * square_weight * grad)
    most = square
    if AMSGRAD:
        before = tl.load(largest + cols, mask, 0.0).to(tl.float32)
        most = tl.where(square < before, before, square)  # A comparison keeps a NaN.
    if QUICK:
        change = mean * -step_size / tl.fma(tl.sqrt(most), correction, eps)
    else:
        change = tl.div_rn(mean * -step_size, tl.fma(tl.sqrt_rn(most), correction, eps))
    bits = _random_bits(number + cols)
    if AMSGRAD:
        _store(largest + cols, most, mask, bits, STOCHASTIC)
    _store(means + cols, mean, mask, bits >> 8, STOCHASTIC)
    _store(squares + cols, square, mask, bits, STOCHASTIC)
    _store(param + cols, tl.fma(value, decay, change), mask, bits >> 16, STOCHASTIC)


@triton.jit
def _random_bits(x: tl.tensor) -> tl.tensor:
    """The hash in reference.py. The masks make the shifts unsigned."""
    x = (x ^ (x >> 16 & 0xFFFF)) * 0x21F0AAAD
    x = (x ^ (x >> 15 & 0x1FFFF)) * 0x735A2D97
    return x ^ (x >> 15 & 0x1FFFF)


@triton.jit
def _store(
    pointers: tl.tensor, x: tl.tensor, mask: tl.tensor, bits: tl.tensor, STOCHASTIC: tl.constexpr
) -> None:
    if STOCHASTIC:
        carried = x.to(tl.int32, bitcast=True) + (bits & 0xFFFF)
        # A GPU's NaN has all its bits set, and would carry into the sign.
        x = tl.where(x == x, (carried & -0x10000).to(tl.float32, bitcast=True), x)
    tl.store(pointers, x.to(pointers.dtype.element_ty), mask)
