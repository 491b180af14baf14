"""Norms on the C++ kernels, whose arguments kernels.h describes."""

import torch

from ...runtime.cpu.calls import call_kernel
from ...runtime.plan import Buffer, Plan, Rows, buffers_and_strides
from .layout import Backward, Formula, Forward

WIDEST_VECTOR = 32
# A group's rows are summed one after another, by one thread, into a row of scratch memory. So long groups
# lose accuracy and leave threads idle, and short ones cost memory.
SHORTEST_GROUP, LONGEST_GROUP = 4, 32
WANTED_GROUPS = 16


def forward(plan: Plan, work: Forward) -> None:
    inputs, strides = buffers_and_strides([work.x, work.residual])
    buffers = [*inputs, work.weight, work.bias, work.out, work.total]
    sizes = work.rows, work.width, *strides
    call_kernel(plan, "norm_forward", buffers, [*sizes, *_dtypes(buffers, work.x), *_options(work.formula)])


def backward(plan: Plan, work: Backward) -> None:
    parameters = [work.d_weight, work.d_bias]
    group_rows, sums_shape = grouped_sums(work.rows, work.width)
    sums = [plan.empty(sums_shape, torch.float32) if gradient else None for gradient in parameters]
    inputs, strides = buffers_and_strides([work.grad, work.grad_total, work.x])
    dtypes = _dtypes([*inputs, work.weight, work.d_bias], work.x)
    buffers = [*inputs, work.weight, work.dx, *parameters, *sums]
    sizes = work.rows, work.width, *strides, group_rows, sums_shape[1]
    call_kernel(plan, "norm_backward", buffers, [*sizes, *dtypes, *_options(work.formula)])


def grouped_sums(rows: int, width: int) -> tuple[int, tuple[int, int]]:
    """The rows in a group, and the shape of the groups' sums."""
    group_rows = min(max(rows // WANTED_GROUPS, SHORTEST_GROUP), LONGEST_GROUP)
    return group_rows, (-(-rows // group_rows), -(-width // WIDEST_VECTOR) * WIDEST_VECTOR)


def _dtypes(buffers: list[Buffer | None], x: Rows) -> list[torch.dtype]:
    return [(buffer or x.buffer).dtype for buffer in buffers]


def _options(formula: Formula) -> tuple[float, float, bool, bool]:
    return formula.eps, formula.offset, formula.centred, formula.rounds_first
