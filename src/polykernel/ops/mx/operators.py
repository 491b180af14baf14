"""The conversions as operators. Values are uint8 here: not every chip has pointers to float8."""

import torch
from torch import Tensor

from ...runtime.plan import Buffer, Plan
from .._op import operator
from .._plans import planned
from . import reference
from .formats import BLOCK, FORMATS
from .layout import arrange, resized, shared


def _quantize(x: Tensor, format: str, axis: int, scale_rounding: str, ties: str) -> tuple[Tensor, Tensor]:
    options = {"format": format, "scale_rounding": scale_rounding, "ties": ties}
    values, scales = reference.mx_quantize(x, axis=axis, **options)
    return values if format == "mxfp4" else values.view(torch.uint8), scales


def _dequantize(values: Tensor, scales: Tensor, format: str, dtype: torch.dtype, axis: int) -> Tensor:
    return reference.mx_dequantize(values, scales, format=format, dtype=dtype, axis=axis)


@operator(reference=_quantize)
def mx_quantize(x: Tensor, format: str, axis: int, scale_rounding: str, ties: str) -> tuple[Tensor, Tensor]:
    values, scales = (
        x.new_empty(shared(x.shape, axis, count), dtype=torch.uint8)
        for count in (FORMATS[format].per_byte, BLOCK)
    )
    _launch_quantize(x, values, scales, format, axis, scale_rounding == "up", ties == "away")
    return values, scales


@operator(reference=_dequantize)
def mx_dequantize(values: Tensor, scales: Tensor, format: str, dtype: torch.dtype, axis: int) -> Tensor:
    shape = resized(values.shape, axis, values.shape[axis] * FORMATS[format].per_byte)
    _launch_dequantize(numbers := values.new_empty(shape, dtype=dtype), values, scales, format, axis)
    return numbers


@planned
def _launch_quantize(
    plan: Plan, x: Buffer, values: Buffer, scales: Buffer, format: str, axis: int, up: bool, away: bool
) -> None:
    work = arrange(plan, FORMATS[format], axis, x, values, scales)
    plan.kernels(__package__).quantize(plan, work, scale_up=up, ties_away=away)


@planned
def _launch_dequantize(
    plan: Plan, numbers: Buffer, values: Buffer, scales: Buffer, format: str, axis: int
) -> None:
    plan.kernels(__package__).dequantize(plan, arrange(plan, FORMATS[format], axis, numbers, values, scales))
