"""The casts in plain PyTorch. Scales are powers of two, so dividing by one rounds nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

E4M3, LARGEST = torch.float8_e4m3fn, 448.0
MULTIPLE = 16  # Of both sides of a right operand.


class Quantized(NamedTuple):
    codes: Tensor  # Row-major on the left, and column-major on the right.
    scales: Tensor  # They broadcast. A row with NaN or infinity has an infinite one.


def by_rows(x: Tensor, transposed: bool = False) -> tuple[Tensor, Tensor]:
    largest = x.abs().amax(1, keepdim=True).double()
    scales = (largest / LARGEST).log2().ceil().clamp(min=-126).exp2().nan_to_num(torch.inf, torch.inf).float()
    codes = (x.float() / scales).nan_to_num(0.0).contiguous().to(E4M3)
    return (codes.t(), scales.t()) if transposed else (codes, scales)


def by_columns(matrices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return by_rows(_padded(torch.cat([*matrices]).t()), True)


def side_by_side(matrices: Sequence[Tensor], with_transpose: bool) -> tuple[Tensor, ...]:
    whole = torch.cat([*matrices], 1)
    return *by_rows(whole), *(by_rows(_padded(whole.t())) if with_transpose else ())


def product(left: Quantized, right: Quantized, bias: Tensor | None) -> Tensor:
    found = left.codes.float() @ right.codes.float() * left.scales * right.scales
    return (found if bias is None else found + bias).bfloat16()


def _padded(x: Tensor) -> Tensor:
    return pad(x, (0, -x.shape[1] % MULTIPLE))
