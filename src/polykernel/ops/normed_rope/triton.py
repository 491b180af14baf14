"""Plans for the Triton kernels."""

from typing import Any

import torch

from ...hardware import describe, plan_grid, plan_rows
from ...runtime.plan import Plan, vector_width
from ...runtime.triton_launch import launch
from ..norm.triton import sum_columns
from ..rope.layout import Heads, arrange
from .layout import NormedRope
from .triton_kernels import normed_rope

LIVE_COPIES = 8
MOST_QUERY_TILES = 4
THREAD_BYTES = 32  # One 128-bit access for each half.
SUMMING_WARPS_PER_CORE = 12  # As many as the registers hold.


def forward(plan: Plan, work: NormedRope) -> None:
    chip, q, k = describe(plan.device), work.sides[0], work.sides[-1]
    results = [side.result for side in work.sides]
    rope = arrange(plan, [*(side.x for side in work.sides), work.cos, work.sin], results, work.turn)
    size = rope.q.head_size
    grads: list[Heads | None] = [None, None]
    if given := [side.grad for side in work.sides if side.grad]:
        incoming = arrange(plan, [*given, rope.cos.buffer, rope.sin.buffer], results, work.turn)
        grads = [incoming.q.source, incoming.k.source]
    tensors = [rope.q.source, grads[0], rope.q.target, rope.k.source, grads[1], rope.k.target]
    strides = [stride for heads in tensors for stride in (heads.strides if heads else (0, 0, 0))]
    strides += [*rope.cos.strides[:2], *rope.sin.strides[:2]]
    buffers = [heads.buffer if heads else None for heads in (*tensors, rope.cos, rope.sin)]
    vector, element_bytes = vector_width(buffers, [size, *strides]), q.x.dtype.itemsize
    # Both take one tile. It suits the keys, unless the queries would then need too many.
    heads = max(rope.k.heads, rope.q.heads // MOST_QUERY_TILES, 1)
    tile = plan_rows(
        chip,
        width=size,
        max_rows=heads,
        row_stride=max(tensor.strides[2] for tensor in tensors if tensor),
        element_bytes=element_bytes,
        live_copies=LIVE_COPIES,
        thread_elements=THREAD_BYTES // element_bytes,
    )
    if tile.cols < size:
        room = f"the {chip.on_chip_bytes} bytes from {chip.on_chip_source}"
        raise ValueError(f"a head of {size} does not fit one tile of {chip.name}, with {room}")
    tokens = rope.outer * rope.inner
    per_core = max(1, SUMMING_WARPS_PER_CORE // tile.warps) if q.d_weight else None
    grid = plan_grid(chip, tokens, per_core=per_core)
    sums: list[Any] = [side.d_weight and plan.empty((grid, size), torch.float32) for side in work.sides]
    launch(
        plan,
        normed_rope,
        grid=grid,
        tile=tile,
        pointers=[*buffers, q.weight, k.weight, sums[0], sums[-1]],
        scalars=[*(n // vector for n in strides), tokens, rope.inner, work.formula.eps, work.formula.offset],
        Q_HEADS=rope.q.heads,
        K_HEADS=rope.k.heads,
        SIZE=size,
        ROTARY=rope.rotary,
        PAIRS=tile.cols // 2,
        INTERLEAVED=work.turn.interleaved,
        ALTERNATING=work.turn.alternating,
        OFFSET=work.formula.offset != 0,
        ROUNDS_FIRST=work.formula.rounds_first,
        VECTOR=vector,
        LOOPS=chip.caps_grid or per_core is not None or tokens > chip.most_programs,
    )
    for partial, side in zip(sums, work.sides, strict=True):
        if side.d_weight:
            sum_columns(plan, chip, partial, side.d_weight)


backward = forward
