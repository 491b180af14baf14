"""The work as every backend takes it: matrices whose blocks run along the rows, or down the columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from ...runtime.plan import Buffer, Plan, Rows
from .formats import BLOCK, Format

Rounding = tuple[bool, bool] | None  # Whether scales round up and ties away from zero. None dequantises.


@dataclass(frozen=True)
class Conversion:
    """`planes` x `rows` x `width` numbers. Values and scales have fewer along the blocks' direction."""

    element: Format
    down: bool
    """Blocks run down the columns of each plane. Otherwise there is one plane."""
    flat: bool
    """All tensors are one dense run of whole blocks."""
    planes: int
    rows: int
    width: int
    numbers: Rows
    values: Rows
    scales: Rows


def resized(shape: Sequence[int], axis: int, length: int) -> tuple[int, ...]:
    sizes = list(shape)
    sizes[axis] = length
    return tuple(sizes)


def shared(shape: Sequence[int], axis: int, count: int) -> tuple[int, ...]:
    """The shape that has one element for each `count` along `axis`, and one for the rest."""
    return resized(shape, axis, (shape[axis] + count - 1) // count)


def arrange(
    plan: Plan, element: Format, axis: int, numbers: Buffer, values: Buffer, scales: Buffer
) -> Conversion:
    outer, length, inner = prod(numbers.shape[:axis]), numbers.shape[axis], prod(numbers.shape[axis + 1 :])
    buffers = numbers, values, scales
    widths = [inner if inner > 1 else buffer.shape[axis] for buffer in buffers]
    # Where the matrix's rows are the tensor's own, they may lie apart.
    own_rows = axis == len(numbers.shape) - (2 if inner > 1 else 1)
    matrices = [
        plan.rows(buffer) if own_rows else Rows(plan.contiguous(buffer), width)
        for buffer, width in zip(buffers, widths, strict=True)
    ]
    if inner > 1:
        return Conversion(element, True, False, outer, length, inner, *matrices)
    if length % BLOCK == 0 and [matrix.stride for matrix in matrices] == widths:
        return Conversion(element, False, True, 1, 1, outer * length, *(Rows(m.buffer, 0) for m in matrices))
    return Conversion(element, False, False, 1, outer, length, *matrices)
