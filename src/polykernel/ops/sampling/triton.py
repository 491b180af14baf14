"""Many programs find the best of each group of logits. Then one for each row chooses, with no sort."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ...hardware import describe, plan_grid, plan_rows
from ...runtime.plan import Buffer, Plan, Scalar
from ...runtime.triton_launch import launch
from . import triton_kernels

_GROUP, _SCORED, _SEARCHED = 64, 1024, 4096  # Tokens, and the most in each kernel's tile.


def run(
    plan: Plan,
    logits: Buffer,
    noise: Buffer | None,
    state: Any,
    ends: Buffer | None,
    pad: Buffer | None,
    filters: bool,
    scalars: Sequence[Scalar],
) -> None:
    chip, (rows, size) = describe(plan.device), logits.shape
    (step, bans_ends, top_k, penalty, temperature, top_p, min_p), groups = scalars, -(-size // _GROUP)
    peaks, winners = (plan.empty((rows, groups), torch.int32) for _ in range(2))
    keys = noise and plan.empty((rows, groups), torch.float32)
    scores, kept = (plan.empty((rows, each), torch.int32) if filters else None for each in (size, groups))
    whole = [
        plan_rows(
            chip, width=width, row_stride=0, element_bytes=4, live_copies=12, thread_elements=8, max_rows=1
        )
        for width in (_SCORED, _SEARCHED)
    ]
    first, second = (replace(each, rows=max(each.cols // _GROUP, 1), cols=_GROUP) for each in whole)
    end_count = ends.numel if ends else 0
    launch(
        plan,
        triton_kernels.score_groups,
        grid=plan_grid(chip, tiles := rows * -(-groups // first.rows)),
        tile=first,
        pointers=[logits, noise, state.seen, ends, scores, peaks, winners, keys],
        scalars=[tiles, bans_ends, penalty, temperature, end_count],
        reads_rows=False,
        SIZE=size,
    )
    positions = (each.numel if each else 0 for each in (state.position, state.position_ids))
    launch(
        plan,
        triton_kernels.choose_tokens,
        grid=plan_grid(chip, rows),
        tile=second,
        pointers=[noise, scores, peaks, winners, keys, kept, ends, pad, *state],
        scalars=[rows, step, top_k, top_p, min_p, end_count, *positions],
        asserts=noise is not None,
        reads_rows=False,
        SIZE=size,
    )
