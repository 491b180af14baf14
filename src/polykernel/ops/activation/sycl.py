"""Plans for the SYCL activation kernels. They have no backward of their own."""

from pathlib import Path

import torch

from ..._compat.tensors import current_queue
from ...hardware import describe
from ...runtime.plan import VECTOR_BYTES, Plan, Rows
from ...runtime.spirv.module import Kernel
from ...runtime.spirv.source import SyclSource
from ...runtime.sycl_launch import launch
from .._checks import rounded_to
from .layout import Formula, Grid

FORMATS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_STEMS = ("silu", "gelu", "gelu_tanh", "gelu_quick", "relu_squared")
_GATED_STEMS = ("silu_gated", "gelu_gated", "gelu_tanh_gated", "fatrelu_gated")
_KERNELS = [f"{stem}_{name}" for stem in _STEMS + _GATED_STEMS for name in FORMATS.values()]
SOURCE = SyclSource(Path(__file__).with_name("kernels.sycl"), _KERNELS)
TOKEN_WORK_ITEMS = 512  # The most that every Intel GPU allows a work-group.
FLAT_WORK_ITEMS = 256
FLAT_GROUPS_PER_CORE = 16  # Enough to fill a core's hardware threads several times.


def run(plan: Plan, direction: str, formula: Formula, grid: Grid, tensors: list[Rows]) -> None:
    gate, up, out = tensors
    if up is None:
        _elementwise(plan, formula, grid, gate, out)
    else:
        _gated(plan, formula, grid, tensors)


def _elementwise(plan: Plan, formula: Formula, grid: Grid, gate: Rows, out: Rows) -> None:
    dtype = out.buffer.dtype
    kernel = SOURCE.kernel(f"{formula.function}_{FORMATS[dtype]}")
    accesses = _accesses(grid.width, dtype)
    most_groups = FLAT_GROUPS_PER_CORE * describe(plan.device).cores
    along = min(_ceil(accesses, FLAT_WORK_ITEMS), most_groups)
    launch(
        plan,
        kernel,
        grid=(along, min(grid.rows, _ceil(most_groups, along))),
        warps=_warps(plan, kernel, min(accesses, FLAT_WORK_ITEMS)),
        pointers=[gate.buffer, out.buffer],
        scalars=[gate.stride, out.stride, grid.rows, grid.width],
    )


def _gated(plan: Plan, formula: Formula, grid: Grid, tensors: list[Rows]) -> None:
    dtype = tensors[0].buffer.dtype
    kernel = SOURCE.kernel(f"{formula.function}_gated_{FORMATS[dtype]}")
    width = grid.grain
    rows = grid.rows * grid.width // width
    strides = [width if grid.flat else tensor.stride for tensor in tensors]
    # Eager compares in the tensor's dtype on a GPU.
    threshold = rounded_to(dtype, formula.threshold)
    launch(
        plan,
        kernel,
        grid=(min(rows, describe(plan.device).max_grid),),
        warps=_warps(plan, kernel, min(_accesses(width, dtype), TOKEN_WORK_ITEMS)),
        pointers=[tensor.buffer for tensor in tensors],
        scalars=[*strides, rows, width, threshold],
    )


def _warps(plan: Plan, kernel: Kernel, work_items: int) -> int:
    return _ceil(work_items, kernel.sub_group_size(current_queue(plan.device.index)))


def _accesses(width: int, dtype: torch.dtype) -> int:
    return _ceil(width * dtype.itemsize, VECTOR_BYTES)


def _ceil(top: int, bottom: int) -> int:
    return -(-top // bottom)
