"""How the kernels of each backend read q, k and v."""

from math import prod

from ...runtime.plan import Buffer, Plan, Rows, is_row_major

_LONGEST_STRIDE = 2**24  # Offsets within a chunk are 32-bit.


def by_token(plan: Plan, x: Buffer, axes: int = 2) -> Rows:
    """A token's heads are adjacent, but may be a part of a wider row."""
    width = prod(x.shape[axes:])
    if is_row_major(x.shape[axes:], x.strides[axes:]):
        leading = [
            (size, stride) for size, stride in zip(x.shape[:axes], x.strides, strict=False) if size > 1
        ]
        stride = leading[-1][1] if leading else width
        if (len(leading) < 2 or leading[0][1] == prod(leading[1])) and stride < _LONGEST_STRIDE:
            return Rows(x, stride)
    return Rows(plan.contiguous(x), width)
