"""The convolution as torch operators. Backward makes the sums again, so only the inputs are saved."""

from typing import Any

from torch import Tensor

from ...runtime.plan import Buffer, Plan
from .._documents import is_for_cpp
from .._op import operator
from .._plans import kernels_for, planned
from . import reference

_MOST_TAPS, _MOST_TRITON_TAPS = 8, 4


def _has_kernels(x: Tensor, weight: Tensor) -> bool:
    return weight.shape[1] <= (_MOST_TAPS if is_for_cpp(x) else _MOST_TRITON_TAPS)


@operator("causal_conv1d", reference.convolve, runs_anywhere=True)
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, silu: bool) -> Tensor:
    if convolve.backend(x, weight, bias, cu_seqlens, silu) == "reference":
        return reference.convolve(x, weight, bias, cu_seqlens, silu)
    _launch(result := x.new_empty(x.shape), x, weight, bias, cu_seqlens, silu)
    return result


convolve.fake(lambda x, weight, bias, cu_seqlens, silu: x.new_empty(x.shape))
convolve.accepts(lambda x, weight, bias, cu_seqlens, silu: _has_kernels(x, weight))


@planned
def _launch(plan: Plan, *args: Any) -> None:
    plan.kernels(__package__).forward(plan, *args)


@convolve.backward()
def _gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
    needs_x: bool,
    needs_weight: bool,
    needs_bias: bool,
    needs_cu_seqlens: bool,
) -> list[Tensor]:
    d_x, parts = kernels_for(__package__, x.device).backward(grad, x, weight, bias, cu_seqlens, silu)
    found = [d_x] * needs_x
    sums = parts.sum(0) if needs_weight or needs_bias else parts
    found += [weight.new_empty(weight.shape).copy_(sums[:-1].T)] if needs_weight else []
    return found + ([sums[-1].to(bias.dtype, copy=True)] if needs_bias and bias is not None else [])


@_gradients.fake
def _(grad: Tensor, x: Tensor, weight: Tensor, bias: Any, *others: Any) -> list[Tensor]:
    return [
        each.new_empty(each.shape) for each, need in zip((x, weight, bias), others[2:5], strict=True) if need
    ]


_gradients.accepts(lambda grad, x, weight, *_: _has_kernels(x, weight))


@operator("causal_conv1d_step", reference.step, mutates=["state"], runs_anywhere=True)
def step(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    _launch_step(result := x.new_empty(x.shape), x, state, weight, bias, silu)
    return result


step.accepts(lambda x, state, weight, bias, silu: state.shape[1] <= _MOST_TAPS and not is_for_cpp(x))


@planned
def _launch_step(plan: Plan, result: Buffer, *args: Any) -> None:
    plan.kernels(__package__).step(plan, result, *args)
