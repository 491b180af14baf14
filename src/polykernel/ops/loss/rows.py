"""Running a backend's loss kernels on tensors that the caller has allocated."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ...runtime import backends
from ...runtime.plan import Buffer, Plan, Rows
from .._routine import kernels_for, run_plan
from .layout import Formula, Work
from .reduction import Tokens


def run_rows(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    formula: Formula,
    *,
    measured: Tokens | None = None,
    statistics: Tensor | None = None,
    upstream: Sequence[Tensor | None] = (None, None, None),
    gradient: Tensor | None = None,
    padding: int = 0,
) -> None:
    """Fill in what is given of `measured` and `gradient`. `layout.Work` describes the arguments.

    `upstream` is for the losses, squares and entropies: one element for each token, or one number for all.
    """
    outputs = [field if field.numel() else None for field in measured] if measured else [None] * 4
    run_plan(_plan_rows, logits, target, weight, *outputs, statistics, *upstream, gradient, padding, *formula)


def rescale(tensor: Tensor, factor: Tensor) -> None:
    """Multiply a dense tensor in place by an fp32 number on its device, at no cost if that is 1."""
    run_plan(_plan_rescale, tensor, factor)


def _backend(plan: Plan, first: Buffer) -> Any:
    if first.dtype not in backends.KERNEL_DTYPES:
        raise TypeError(f"the loss kernels do not take {first.dtype}; call the function in polykernel.ops")
    return kernels_for(__package__, plan.device)


def _plan_rows(plan: Plan, logits: Buffer, target: Buffer, weight: Any, *rest: Any) -> list[Buffer]:
    losses, squares, entropies, predictions, statistics, *upstream, gradient, padding = rest[:-4]
    formula, (rows, width) = Formula(*rest[-4:]), logits.shape
    plan_target_check(plan, target, width, formula.ignore_index)
    d_losses, d_squares, d_entropies = (
        grad and Rows(grad, grad.strides[0] if grad.shape else 0) for grad in upstream
    )
    work = Work(
        formula,
        rows,
        width,
        plan.rows(logits),
        padding,
        plan.unit_stride(target),
        weight and plan.unit_stride(weight),
        losses,
        squares,
        entropies,
        predictions,
        statistics,
        d_losses,
        d_squares,
        d_entropies,
        gradient and plan.rows(gradient),
    )
    _backend(plan, logits).token_losses(plan, work)
    return [logits]


def _plan_rescale(plan: Plan, tensor: Buffer, factor: Buffer) -> list[Buffer]:
    _backend(plan, tensor).rescale(plan, tensor, factor)
    return [tensor]


def plan_target_check(plan: Plan, target: Buffer, width: int, ignore_index: int) -> None:
    """Elsewhere than on the CPU, kernels assert."""
    if plan.device.type == "cpu":
        plan.steps.append(partial(_check_targets, target.slot, width, ignore_index))


def _check_targets(slot: int, width: int, ignore_index: int, tensors: Sequence[Any]) -> None:
    target = tensors[slot]
    wrong = (target != target.clamp(0, width - 1)) & (target != ignore_index)
    if wrong.any():
        raise IndexError(
            f"Target {target[wrong][0].item()} is out of bounds: there are {width} classes, "
            f"and ignore_index is {ignore_index}"
        )
