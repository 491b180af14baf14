"""Group norm on the C++ kernel, whose arguments kernels.h describes."""

import torch

from ...runtime.cpu.calls import call_kernel
from ...runtime.plan import Plan, buffers_and_strides
from .layout import Work

TABLES = 6
SPAN = 64  # Positions whose sums are added in fp32.


def run(plan: Plan, work: Work) -> None:
    inputs, strides = buffers_and_strides([work.x, work.grad])
    splits = -(-work.positions // SPAN) if work.channels_last else 1
    scratch = [
        plan.empty((count, work.samples, work.channels), torch.float32) for count in (TABLES, 2 * splits)
    ]
    inputs += work.weight, work.bias
    dtypes = [(buffer or work.x.buffer).dtype for buffer in (*inputs, work.out)]
    buffers = [*inputs, work.statistics, work.out, work.d_weight, work.d_bias, *scratch]
    sizes = work.samples, work.channels, work.positions, work.groups, *strides, SPAN
    call_kernel(plan, "group_norm", buffers, [*sizes, *dtypes, work.eps, work.channels_last, work.silu])
