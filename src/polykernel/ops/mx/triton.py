"""Plans for the Triton kernels."""

import struct
from functools import partial
from math import gcd
from typing import Any

from ...hardware import Chip, Tile, describe, plan_grid, plan_rows, plan_stream
from ...runtime.plan import VECTOR_BYTES, Plan
from ...runtime.triton_launch import launch
from .formats import BLOCK
from .layout import Conversion, Rounding
from .triton_kernels import mx_dequantize, mx_quantize

LIVE_COPIES = 16
THREAD_ELEMENTS = 32
WIDEST_BAND = 256


def run(plan: Plan, work: Conversion, rounding: Rounding) -> None:
    if rounding:
        largest, (up, away) = int.from_bytes(struct.pack("<f", work.element.largest), "little"), rounding
        _record(plan, mx_quantize, work, LARGEST=largest, UP=up, AWAY=away)
    else:
        # Each thread loads just the bytes for its own 128-bit stores, so that no number changes threads.
        _record(plan, mx_dequantize, work, reads_rows=False)


def _record(plan: Plan, kernel: Any, work: Conversion, **options: Any) -> None:
    chip, element, matrices = describe(plan.device), work.element, (work.numbers, work.values, work.scales)
    shares = (1, 1, 1) if work.down else (1, element.per_byte, BLOCK)
    strides = [(matrix.stride, share) for matrix, share in zip(matrices, shares, strict=True)]
    widest = VECTOR_BYTES // work.numbers.buffer.dtype.itemsize
    vector = gcd(widest, work.width, *(stride * share for stride, share in strides))
    splits = kernel is mx_quantize and element.per_byte == 2
    tile = _band(chip, work) if work.down else _run(chip, work, splits=splits)
    tiles = work.planes * tile.count(work.rows, work.width)
    extent = work.rows, work.width // vector, tiles, tile.count(1, work.width)
    launch(
        plan,
        kernel,
        grid=plan_grid(chip, tiles),
        tile=tile,
        pointers=[matrix.buffer for matrix in matrices],
        scalars=[*(stride // max(1, vector // share) for stride, share in strides), *extent],
        **options,
        BITS=element.bits,
        MANTISSA=element.mantissa_bits,
        BIAS=element.bias,
        DOWN=work.down,
        VECTOR=vector,
    )


def _element_bytes(work: Conversion) -> int:
    """About the mean of a number's and a value's, since a tile is read as one and written as the other."""
    return work.numbers.buffer.dtype.itemsize // 2


def _run(chip: Chip, work: Conversion, *, splits: bool) -> Tile:
    """A kernel that `splits` numbers into pairs has rows of two, which a chip may pad."""
    return plan_stream(
        chip,
        width=None if work.flat else -(-work.width // BLOCK) * BLOCK,
        row_stride=max(work.numbers.stride, work.values.stride, work.scales.stride),
        element_bytes=_element_bytes(work),
        live_copies=LIVE_COPIES * (max(1, chip.row_alignment // 2) if splits else 1),
        thread_elements=THREAD_ELEMENTS,
    )


def _band(chip: Chip, work: Conversion) -> Tile:
    """The widest tile that is one block high."""
    width = min(max(work.width, BLOCK), WIDEST_BAND)
    plan = partial(plan_rows, chip, row_stride=1, live_copies=LIVE_COPIES, thread_elements=THREAD_ELEMENTS)
    while width:
        tile = plan(width=width, element_bytes=_element_bytes(work), max_rows=BLOCK)
        if tile.rows == BLOCK:
            return tile
        width //= 2
    raise ValueError(f"a column of {BLOCK} numbers does not fit {chip.name}")
