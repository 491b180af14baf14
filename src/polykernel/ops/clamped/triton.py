"""The plan for the Triton kernel."""

from math import gcd

import torch

from ...hardware import describe, plan_grid, plan_stream
from ...runtime.plan import VECTOR_BYTES, Plan
from ...runtime.triton_launch import launch
from .layout import Work
from .triton_kernels import clamped_swiglu

LIVE_COPIES = 16
THREAD_BYTES = 64  # Two 128-bit accesses for the gates, and two for the rest.


def forward(plan: Plan, work: Work) -> None:
    chip, dtype = describe(plan.device), work.x.buffer.dtype
    # A thread's results are half as wide as its pairs. Wider ones would have to change threads.
    vector = gcd(VECTOR_BYTES // dtype.itemsize, 2 * work.grain, work.x.stride, 2 * work.result.stride)
    half = max(1, vector // 2)
    tile = plan_stream(
        chip,
        width=None if work.dense else 2 * work.pairs,
        row_stride=max(work.x.stride, work.result.stride, 2 * work.grain),
        element_bytes=dtype.itemsize // 2,  # Each pair makes one result.
        live_copies=LIVE_COPIES,
        thread_elements=THREAD_BYTES // dtype.itemsize,
    )
    tiles, exact = tile.count(work.rows, 2 * work.pairs), dtype == torch.float32
    extent = work.rows, work.pairs // half, tiles, tile.count(1, 2 * work.pairs)
    launch(
        plan,
        clamped_swiglu,
        grid=plan_grid(chip, tiles),
        tile=tile,
        pointers=[work.x.buffer, work.result.buffer, work.d_x],
        scalars=[work.x.stride // vector, work.result.stride // half, *extent, work.alpha, work.limit],
        flush_subnormals=not exact,
        ROWS=tile.rows,
        PAIRS=tile.cols // 2,
        VECTOR=vector,
        HALF=half,
        LOOPS=chip.caps_grid,
    )


backward = forward
