"""Plans for the Triton activation kernels."""

from collections.abc import Sequence
from functools import partial

import torch

from ...hardware import describe, plan_grid, plan_stream
from ...runtime.plan import VECTOR_BYTES, Plan, Rows, buffers_and_strides, vector_width
from ...runtime.triton_launch import launch
from .._checks import rounded_to
from .layout import Formula, Grid
from .triton_kernels import activation_backward, activation_forward

LIVE_COPIES = 10
THREAD_BYTES = 32


def run(plan: Plan, direction: str, formula: Formula, grid: Grid, tensors: Sequence[Rows | None]) -> None:
    first = next(filter(None, tensors)).buffer
    widest = VECTOR_BYTES // first.dtype.itemsize
    part = partial(_launch, plan, direction, formula)
    if not grid.flat:
        part(grid, tensors, vector_width([first], [grid.grain, *(rows.stride for rows in tensors if rows)]))
    elif grid.grain % widest == 0:
        part(grid, tensors, widest)
    else:
        # The last few elements go alone, so that the rest keep their 128-bit accesses at every length.
        body = (grid.width - 1) // widest * widest
        part(grid._replace(width=body), tensors, widest)
        part(grid._replace(width=grid.width - body), [rows and rows.shifted(body) for rows in tensors], 1)


def _launch(
    plan: Plan, direction: str, formula: Formula, grid: Grid, tensors: Sequence[Rows | None], vector: int
) -> None:
    chip, width, is_forward = describe(plan.device), grid.width, direction == "forward"
    buffers, strides = buffers_and_strides(tensors)
    dtype = next(filter(None, buffers)).dtype
    # A lone half-precision tensor leaves no time for exact division, and rounds its last bits away.
    exact = tensors[1 if is_forward else 2] is not None or dtype == torch.float32
    exact = exact or formula.function in ("relu_squared", "identity")
    # The branches in libdevice's tanh keep so many values alive that backward must hold half as much.
    crowded = exact and formula.function == "gelu_tanh" and not is_forward
    tile = plan_stream(
        chip,
        width=None if grid.flat else width,
        row_stride=max(strides),
        element_bytes=dtype.itemsize,
        live_copies=LIVE_COPIES,
        thread_elements=THREAD_BYTES // dtype.itemsize // (2 if crowded else 1),
    )
    tiles = tile.count(grid.rows, width)
    # Eager compares in the tensor's dtype on a GPU, and in fp32 on the CPU.
    compared_in = torch.float32 if plan.device.type == "cpu" else dtype
    threshold = rounded_to(compared_in, formula.threshold)
    extent = [grid.rows, width // vector, tiles, tile.count(1, width)]
    launch(
        plan,
        activation_forward if is_forward else activation_backward,
        grid=max(1, plan_grid(chip, tiles)),
        tile=tile,
        pointers=buffers,
        scalars=[*(stride // vector for stride in strides), *extent, threshold],
        flush_subnormals=not exact or formula.function == "gelu",
        FUNCTION=formula.function,
        EXACT=exact,
        VECTOR=vector,
    )
