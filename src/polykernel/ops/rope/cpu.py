"""Rotary embedding on the C++ kernel, whose arguments kernels.h describes."""

import torch

from ...runtime.cpu.calls import call_kernel
from ...runtime.plan import Plan
from .layout import Rope


def rotate(plan: Plan, work: Rope) -> None:
    for rotation in (each for each in (work.q, work.k) if each.heads):
        sizes = work.outer, work.inner, rotation.heads
        tensors = rotation.source, work.cos, work.sin, rotation.target
        # Walk in the output's memory order, with the axes of size one outermost.
        axes = sorted(range(3), key=lambda axis: (sizes[axis] > 1, -rotation.target.strides[axis]))
        scalars: list[int | torch.dtype] = [*(sizes[axis] for axis in axes), rotation.head_size, work.rotary]
        for tensor in tensors:
            scalars += [*(tensor.strides[axis] for axis in axes), tensor.buffer.dtype]
        buffers = [tensor.buffer for tensor in tensors]
        call_kernel(plan, "rope", buffers, [*scalars, *work.turn[1:]])
