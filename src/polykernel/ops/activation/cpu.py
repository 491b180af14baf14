"""Activations on the C++ kernels, whose arguments kernels.h describes."""

from ...runtime.cpu.calls import call_kernel
from ...runtime.plan import Plan, Rows, buffers_and_strides
from .layout import Formula, Grid

# In the order of the C++ enum.
FUNCTIONS = ("silu", "gelu", "gelu_tanh", "gelu_quick", "fatrelu", "relu_squared", "identity")


def run(plan: Plan, direction: str, formula: Formula, grid: Grid, tensors: list[Rows | None]) -> None:
    buffers, strides = buffers_and_strides(tensors)
    options = next(filter(None, buffers)).dtype, FUNCTIONS.index(formula.function), formula.threshold
    call_kernel(plan, f"activation_{direction}", buffers, [grid.rows, grid.width, *strides, *options])
