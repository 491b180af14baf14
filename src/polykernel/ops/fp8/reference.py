"""The casts in plain PyTorch. Scales are powers of two, so dividing by one rounds nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

E4M3, LARGEST = torch.float8_e4m3fn, 448.0
MULTIPLE = 16  # Of both sides of a right operand.

Quantized = tuple[Tensor, Tensor]
"""Codes, row-major on the left and column-major on the right; and scales, which broadcast.

A row with NaN or infinity has an infinite scale.
"""


def for_forward(x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    return [*_by_rows(x), *(each.t() for weight in weights for each in _by_rows(weight))]


def for_backward(right: Sequence[Tensor], left: Sequence[Tensor], with_transpose: bool) -> list[Tensor]:
    found = [each.t() for each in _by_rows(_padded(torch.cat([*right]).t()))]
    if left:
        found += _by_rows(whole := torch.cat([*left], 1))
        found += _by_rows(_padded(whole.t())) if with_transpose else ()
    return found


def product(left: Quantized, right: Quantized, bias: Tensor | None) -> Tensor:
    found = left[0].double() @ right[0].double() * left[1] * right[1]  # Autocast leaves fp64 alone.
    return (found if bias is None else found + bias).bfloat16()


def _by_rows(x: Tensor) -> Quantized:
    largest = x.abs().amax(1, keepdim=True).double()
    scales = (largest / LARGEST).log2().ceil().clamp(min=-126).exp2().nan_to_num(torch.inf, torch.inf).float()
    return (x.float() / scales).nan_to_num(0.0).contiguous().to(E4M3), scales


def _padded(x: Tensor) -> Tensor:
    return pad(x, (0, -x.shape[1] % MULTIPLE))
