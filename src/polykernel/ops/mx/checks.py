"""The conversions' argument checks."""

import torch
from torch import Tensor

from .._checks import check_option, check_shape, check_tensor
from .formats import BLOCK, FORMATS
from .layout import shared

NUMBERS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_quantize(x: Tensor, format: str, axis: int, scale_rounding: str, ties: str) -> None:
    check_tensor("x", x, min_dims=1)
    if x.dtype not in NUMBERS:
        raise TypeError(f"x must have a floating-point dtype of 16 bits or more; got {x.dtype}")
    check_option("format", format, FORMATS)
    _check_axis(axis, x)
    check_option("scale_rounding", scale_rounding, ("up", "down"))
    check_option("ties", ties, ("even", "away"))


def check_dequantize(values: Tensor, scales: Tensor, format: str, dtype: torch.dtype, axis: int) -> None:
    check_option("format", format, FORMATS)
    element = FORMATS[format]
    _check_bytes("values", values, element.dtype, format)
    _check_bytes("scales", scales, torch.uint8, format)
    if scales.device != values.device:
        raise ValueError(f"scales is on {scales.device}, but values is on {values.device}")
    if dtype not in NUMBERS:
        raise TypeError(f"dtype must be a floating-point dtype of 16 bits or more; got {dtype!r}")
    _check_axis(axis, values)
    expected = shared(values.shape, axis, BLOCK // element.per_byte)
    check_shape("scales", scales, expected, "one for each block of 32 values along the axis")


def _check_bytes(name: str, tensor: object, dtype: torch.dtype, format: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must have dtype {dtype} for {format}; got {tensor.dtype}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor; got {tensor.layout}")


def _check_axis(axis: object, tensor: Tensor) -> None:
    if isinstance(axis, bool) or not isinstance(axis, int):
        raise TypeError(f"axis must be an int; got {type(axis).__name__}")
    if not -tensor.dim() <= axis < tensor.dim():
        raise ValueError(f"axis must name a dimension of shape {tuple(tensor.shape)}; got {axis}")
