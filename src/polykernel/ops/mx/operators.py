"""The conversions as operators. Values are uint8 here: not every chip has pointers to float8."""

import torch
from torch import Tensor

from ...runtime.plan import Buffer, Plan
from .._op import operator
from .._plans import planned
from . import reference
from .formats import BLOCK, FORMATS
from .layout import Rounding, arrange, resized, shared


def _quantize(x: Tensor, format: str, axis: int, scale_rounding: str, ties: str) -> tuple[Tensor, Tensor]:
    values, scales = reference.mx_quantize(x, format, axis, scale_rounding, ties)
    return values if format == "mxfp4" else values.view(torch.uint8), scales


@operator(reference=_quantize)
def mx_quantize(x: Tensor, format: str, axis: int, scale_rounding: str, ties: str) -> tuple[Tensor, Tensor]:
    values, scales = (
        x.new_empty(shared(x.shape, axis, count), dtype=torch.uint8)
        for count in (FORMATS[format].per_byte, BLOCK)
    )
    _launch(x, values, scales, format, axis, (scale_rounding == "up", ties == "away"))
    return values, scales


@operator(reference=reference.mx_dequantize)
def mx_dequantize(values: Tensor, scales: Tensor, format: str, dtype: torch.dtype, axis: int) -> Tensor:
    shape = resized(values.shape, axis, values.shape[axis] * FORMATS[format].per_byte)
    _launch(numbers := values.new_empty(shape, dtype=dtype), values, scales, format, axis, None)
    return numbers


@planned
def _launch(
    plan: Plan, numbers: Buffer, values: Buffer, scales: Buffer, format: str, axis: int, rounding: Rounding
) -> None:
    work = arrange(plan, FORMATS[format], axis, numbers, values, scales)
    plan.kernels(__package__).run(plan, work, rounding)
