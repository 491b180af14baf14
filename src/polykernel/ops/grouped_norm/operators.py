"""The group norm operator. Its statistics are a second result, as backward would need a pass for them."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...runtime.plan import Buffer, Plan, Rows
from .._checks import check_int, check_number, check_shape, check_tensor
from .._gradients import pull_back, spread
from .._op import Derivative, Gradients, Needs, operator
from .._plans import planned
from . import reference
from .layout import Work
from .reference import CHANNELS_LAST, is_channels_last


@operator(reference=reference.with_statistics)
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    eps: float,
    activation: str | None,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    out, statistics = _like(x, dtype), x.new_empty((x.shape[0], num_groups, 2), dtype=torch.float32)
    _launch(x, None, weight, bias, statistics, [out, None, None], is_channels_last(x), eps, activation)
    return out, statistics


@group_norm.check
def _(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    eps: float,
    activation: str | None,
    dtype: torch.dtype | None,
) -> None:
    check_tensor("x", x, min_dims=2)
    check_int("num_groups", num_groups)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(
            f"num_groups must be positive and divide the {x.shape[1]} channels; got {num_groups}"
        )
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None:
            check_tensor(name, value, like=x)
            check_shape(name, value, (x.shape[1],), "one for each channel")
    check_number("eps", eps, minimum=0.0)
    if not isinstance(activation, str | None) or activation not in (None, "silu"):
        raise ValueError(f"activation must be None or 'silu'; got {activation!r}")


@group_norm.derivative
def _(
    needs: Needs,
    result: tuple[Tensor, Tensor],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    eps: float,
    activation: str | None,
    dtype: torch.dtype | None,
) -> Derivative:
    wanted: Any = needs[:3]

    def backward(grad: Tensor, _: Tensor | None, *saved: Any) -> Gradients:
        options: Any = *wanted, eps, activation
        return spread(group_norm_backward(grad, *saved, *options), wanted)

    return Derivative(backward, (x, weight, bias, result[1]), (result[1],))


def _gradients_reference(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    needs_x: bool,
    needs_weight: bool,
    needs_bias: bool,
    eps: float,
    activation: str | None,
) -> list[Tensor]:
    def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return reference.group_norm(x.to(grad.dtype), statistics.shape[1], weight, bias, eps, activation)

    return pull_back(forward, (x, weight, bias), (needs_x, needs_weight, needs_bias), grad)


@operator(reference=_gradients_reference)
def group_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    needs_x: bool,
    needs_weight: bool,
    needs_bias: bool,
    eps: float,
    activation: str | None,
) -> list[Tensor]:
    found = [_like(x, None) if needs_x else None]
    for parameter, need in ((weight, needs_weight), (bias, needs_bias)):
        found.append(parameter.new_empty(parameter.shape) if need and parameter is not None else None)
    _launch(x, grad, weight, bias, statistics, found, is_channels_last(x), eps, activation)
    return [each for each in found if each is not None]


def _like(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    order = CHANNELS_LAST[x.dim()] if is_channels_last(x) else torch.contiguous_format
    return torch.empty_like(x, dtype=dtype, memory_format=order)


@planned
def _launch(
    plan: Plan,
    x: Buffer,
    grad: Buffer | None,
    weight: Buffer | None,
    bias: Buffer | None,
    statistics: Buffer,
    results: Sequence[Buffer | None],
    channels_last: bool,
    eps: float,
    activation: str | None,
) -> None:
    samples, channels, positions = x.shape[0], x.shape[1], prod(x.shape[2:])
    channels_last |= positions == 1

    def rows(buffer: Buffer) -> Rows:
        if channels_last:
            return plan.rows(buffer, (0, *range(2, len(x.shape)), 1))
        return Rows(plan.contiguous(buffer), positions)

    options = statistics.shape[1], channels_last, float(eps), activation is not None
    parameters = weight and plan.unit_stride(weight), bias and plan.unit_stride(bias)
    inputs: Any = rows(x), grad and rows(grad), *parameters, plan.contiguous(statistics), *results
    plan.kernels(__package__).run(plan, Work(samples, channels, positions, *options, *inputs))
