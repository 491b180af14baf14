"""The norm's and the rotation's C++ kernels, one after the other."""

from ...runtime.plan import Buffer, Plan, Rows, contiguous_strides
from ..norm import cpu as norm
from ..norm.layout import Backward, Forward
from ..rope import cpu as rope
from ..rope.layout import arrange
from .layout import NormedRope, Side


def forward(plan: Plan, work: NormedRope) -> None:
    normed = [_scratch(plan, side) for side in work.sides]
    for side, out in zip(work.sides, normed, strict=True):
        x = _rows(plan, side)
        norm.forward(plan, Forward(work.formula, *side.x.extent, x, None, side.weight, None, out, None))
    results = [side.result for side in work.sides]
    rope.rotate(plan, arrange(plan, [*normed, work.cos, work.sin], results, work.turn))


def backward(plan: Plan, work: NormedRope) -> None:
    d_normed = [_scratch(plan, side) for side in work.sides]
    inputs = [*(side.grad for side in work.sides if side.grad), work.cos, work.sin]
    rope.rotate(plan, arrange(plan, inputs, d_normed, work.turn._replace(transposed=True)))
    for side, grad in zip(work.sides, d_normed, strict=True):
        rows, width = side.x.extent
        tensors = Rows(grad, width), None, _rows(plan, side), side.weight, side.result, side.d_weight, None
        norm.backward(plan, Backward(work.formula, rows, width, *tensors))


def _scratch(plan: Plan, side: Side) -> Buffer:
    order = _order(side)
    strides = dict(zip(order, contiguous_strides([side.x.shape[axis] for axis in order]), strict=True))
    return plan.empty(side.x.shape, side.normed_dtype, [strides[axis] for axis in sorted(order)])


def _rows(plan: Plan, side: Side) -> Rows:
    return plan.rows(side.x, _order(side))


def _order(side: Side) -> list[int]:
    """The axes, as the result holds them in memory."""
    *leading, last = range(len(side.x.shape))
    return [*sorted(leading, key=lambda axis: -side.result.strides[axis]), last]
