"""Modulation on the C++ kernels, whose arguments kernels.h describes."""

from collections.abc import Sequence
from typing import Any

import torch

from ...runtime.cpu.calls import call_kernel
from ...runtime.plan import Buffer, Plan
from ..norm.cpu import grouped_sums
from .layout import Backward, Formula, Forward, flattened


def forward(plan: Plan, work: Forward) -> None:
    inputs, strides = flattened([work.x, work.branch], [work.gate, work.scale, work.shift])
    outputs = [work.total, work.out]
    scalars: list[Any] = [*work.extent, *strides, *_dtypes([*inputs[:-1], *outputs]), *_options(work.formula)]
    call_kernel(plan, "modulation_forward", [*inputs, *outputs], scalars)


def backward(plan: Plan, work: Backward) -> None:
    samples, tokens, width = work.extent
    group_rows, (groups, padded) = grouped_sums(tokens, width)
    shape = samples * groups, padded
    sums = [gradient and plan.empty(shape, torch.float32) for gradient in work.wanted[2:]]
    inputs, strides = flattened(
        [work.grad, work.grad_total, work.total, work.branch], [work.gate, work.scale]
    )
    dtypes = _dtypes([*inputs, *work.wanted[:2]])
    scalars: list[Any] = [*work.extent, *strides, group_rows, shape[1], *dtypes, *_options(work.formula)]
    call_kernel(plan, "modulation_backward", [*inputs, *work.wanted, *sums], scalars)


def _dtypes(buffers: Sequence[Buffer | None]) -> list[torch.dtype]:
    first = next(filter(None, buffers))
    return [(buffer or first).dtype for buffer in buffers]


def _options(formula: Formula) -> tuple[float, float, bool, bool]:
    return formula.eps, formula.offset, formula.norm is not None, formula.norm == "layer"
