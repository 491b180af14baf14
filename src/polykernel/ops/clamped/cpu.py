"""The operator on the C++ kernel, whose arguments kernels.h describes."""

from ...runtime.cpu.calls import call_kernel
from ...runtime.plan import Plan
from .layout import Work


def forward(plan: Plan, work: Work) -> None:
    sizes = work.rows, work.pairs, work.x.stride, work.result.stride
    buffers = [work.x.buffer, work.result.buffer, work.d_x]
    call_kernel(plan, "clamped_swiglu", buffers, [*sizes, work.x.buffer.dtype, work.alpha, work.limit])


backward = forward
