"""Both recurrences as one torch operator. Only its inputs are saved: backward makes the states again."""

from typing import Any

import torch
from torch import Tensor

from ...hardware import describe, plan_recurrence, vendor_of
from ...runtime.plan import Buffer, Plan
from .._documents import documents_in, is_for_cpp
from .._gradients import pull_back, spread
from .._op import Derivative, Gradients, Needs, operator
from .._plans import kernels_for, planned
from . import reference
from .reference import Inputs, Options

_OUTPUT_ONLY = "q", "skip"  # They have no part in the final state.


@operator("linear_attention", reference.scan, runs_anywhere=True)
def scan(of: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    if scan.backend(of, options) == "reference":  # Autograd would save many times the inputs' size.
        return _in_fp32(of, options)
    output, final_state = kernels_for(__package__, of.v.device).forward(of, options)
    return output, final_state


def _in_fp32(of: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    """With no tensor cores, rounding the products' operands would gain nothing."""
    output, final_state = reference.scan(of._replace(v=of.v.to(reference.wide_dtype(of.v))), options)
    return output.to(of.v.dtype), final_state


@scan.fake
def _(of: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    shape = documents_in(of.v, of.cu_seqlens), of.v.shape[2], of.k.shape[3], of.v.shape[3]
    return of.v.new_empty(of.v.shape), of.v.new_empty(shape, dtype=reference.wide_dtype(of.v))


def _has_kernels(k: Tensor, v: Tensor) -> bool:
    if is_for_cpp(k):
        return True
    if not getattr(vendor_of(k.device), "describe", None):
        return False
    return plan_recurrence(describe(k.device), k.shape[-1], v.shape[-1], v.dtype.itemsize) is not None


scan.accepts(lambda of, options: _has_kernels(of.k, of.v))


@scan.derivative
def _(needs: Needs, result: tuple[Tensor, Tensor], of: Inputs, options: Options) -> Derivative:
    wanted = [*needs[: len(of) - 1]]

    def backward(grad: Tensor | None, final_grad: Tensor | None, *saved: Any) -> Gradients:
        of = Inputs(*saved)
        used = [
            need and (grad is not None or name not in _OUTPUT_ONLY)
            for name, need in zip(of._fields, wanted, strict=False)
        ]
        grad = torch.zeros_like(of.v) if grad is None else grad
        return spread(_gradients(of, grad, final_grad, options, used) if any(used) else [], used)

    moves_state = any(
        need for name, need in zip(of._fields, wanted, strict=False) if name not in _OUTPUT_ONLY
    )
    return Derivative(backward, of, constants=() if moves_state else result[1:])


def _gradients_reference(
    of: Inputs, grad: Tensor, final_grad: Tensor | None, options: Options, wanted: list[bool]
) -> list[Tensor]:
    def results(*tensors: Any) -> tuple[Tensor, Tensor]:
        return _in_fp32(Inputs._make((*tensors, of.cu_seqlens)), options)

    return pull_back(results, of[:-1], wanted, grad, final_grad)


@operator("linear_attention_backward", _gradients_reference)
def _gradients(
    of: Inputs, grad: Tensor, final_grad: Tensor | None, options: Options, wanted: list[bool]
) -> list[Tensor]:
    d_q, d_k, d_v, d_g, d_beta, d_skip, d_state = kernels_for(__package__, grad.device).backward(
        of, grad, final_grad, options
    )
    found = d_q, d_k, d_v, d_g, d_beta, d_skip if of.skip is None else d_skip.sum(0), d_state
    return [
        each.to(x.dtype) for each, x, need in zip(found, of, wanted, strict=False) if need and x is not None
    ]


@_gradients.fake
def _(
    of: Inputs, grad: Tensor, final_grad: Tensor | None, options: Options, wanted: list[bool]
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, need in zip(of, wanted, strict=False) if need and x is not None]


_gradients.accepts(lambda of, grad, final_grad, options, wanted: _has_kernels(of.k, of.v))


@operator("linear_attention_step", reference.step, mutates=["state"], runs_anywhere=True)
def step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    skip: Tensor | None,
    state: Tensor,
    options: Options,
) -> Tensor:
    _launch_step(result := v.new_empty(v.shape), q, k, v, g, beta, skip, state, options)
    return result


step.accepts(lambda q, k, v, g, beta, skip, state, options: not is_for_cpp(k) and _has_kernels(k, v))


@planned
def _launch_step(plan: Plan, result: Buffer, *args: Any) -> None:
    plan.kernels(__package__).step(plan, result, *args)
