"""Linear layers on a few rows, with the norm before them and the gate or residual after, for `generate`."""

from typing import Any

import torch
from torch import Tensor

from ...runtime import backends
from ...runtime.plan import Buffer, Plan
from .._op import operator
from .._plans import mapped, planned
from . import checks, reference
from .reference import BLOCKS, MOST_RANK, MOST_ROWS, MOST_WEIGHTS, NO_NORM, Arguments, Norm

__all__ = ["BLOCKS", "MOST_RANK", "MOST_ROWS", "MOST_WEIGHTS", "NO_NORM", "Arguments", "Norm", "matvec"]


@operator(reference=reference.matvec, runs_anywhere=True)
def matvec(
    x: Tensor,
    weights: list[Tensor],
    dtype: torch.dtype,
    result_dtype: torch.dtype,
    biases: list[Tensor],
    residual: Tensor | None,
    norm: Norm,
    gate: str,
    downs: list[Tensor | None],
    ups: list[Tensor | None],
    scalings: list[float],
    table: Tensor | None,
    scales: list[Tensor],
    block: int,
    overlaps: bool,
) -> list[Tensor]:
    """`rms_norm(x) @ (weight + scaling * up @ down).T + bias + residual` for each weight.

    The weights multiply in `dtype`. With a `gate`, there are the gate's and up's, and they give one result.
    With a `table` they are `[outputs, inputs / 2]` bytes, and each has one or four of `scales`, as in
    `nf4_dequantize`. It `overlaps` the kernel before it, where a chip can, if the caller knows that no
    recent kernel writes to any argument but `x` and the residual.
    """
    results = [x.new_empty(len(x), len(each), dtype=result_dtype) for each in weights[: 1 if gate else None]]
    layers = weights, dtype, result_dtype, biases, residual, norm, gate
    _launch(results, x, *layers, downs, ups, scalings, table, scales, block, overlaps)
    return results


matvec.check(checks.check)


def _has_kernel(*args: Any, **_: Any) -> bool:
    call = Arguments(*args)
    adapters = [each for each in (*call.downs, *call.ups) if each is not None]
    if any(len({each.dtype for each in group}) > 1 for group in (call.weights, call.biases, adapters)):
        return False
    if any(each is not None and len(each) > MOST_RANK for each in call.downs):
        return False
    if call.table is not None and not (call.table.dtype == torch.float32 and call.block in BLOCKS):
        return False
    is_cpp = call.x.is_cpu and backends.forced != "triton"
    return len(call.x) <= MOST_ROWS and not (is_cpp and call.table is not None)


matvec.accepts(_has_kernel)


@planned
def _launch(plan: Plan, results: list[Buffer], *args: Any) -> None:
    call = mapped(plan.contiguous, Buffer, Arguments(*args))
    if call.table:
        call = call._replace(weights=[*map(plan.aligned, call.weights)])
    # A copy would be the kernel before.
    plan.kernels(__package__).run(plan, call._replace(overlaps=call.overlaps and not plan.copies), results)
