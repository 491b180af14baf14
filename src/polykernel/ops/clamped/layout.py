"""The work as every backend takes it: rows of pairs, and rows with one result for each pair."""

from dataclasses import dataclass

import torch

from ...runtime.plan import Buffer, Plan, Rows


@dataclass(frozen=True)
class Work:
    rows: int
    pairs: int
    """In each row. Dense tensors are one long row."""
    grain: int
    """A divisor of `pairs` that does not change with the number of tokens."""
    dense: bool
    alpha: float
    limit: float
    """Rounded to the tensors' dtype, in which torch clamps and compares."""
    x: Rows
    result: Rows
    """Forward writes it. For backward it is the result's gradient."""
    d_x: Buffer | None
    """Contiguous."""


def work_of(plan: Plan, x: Buffer, result: Buffer, d_x: Buffer | None, alpha: float, limit: float) -> Work:
    grain, pairs, results = result.shape[-1], plan.rows(x), plan.rows(result)
    dense = (pairs.stride, results.stride) == (2 * grain, grain)
    width = result.numel if dense else grain
    rounded = torch.tensor(limit, dtype=x.dtype, device="cpu").item()
    return Work(result.numel // width, width, grain, dense, float(alpha), rounded, pairs, results, d_x)
