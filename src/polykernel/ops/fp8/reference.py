"""The casts in plain PyTorch. Scales are powers of two, so dividing by one rounds nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

E4M3, LARGEST = torch.float8_e4m3fn, 448.0
MULTIPLE = 16  # Of the operands' widths, and of the right one's rows.


class Quantized(NamedTuple):
    codes: Tensor  # As bytes.
    scales: Tensor  # A row with NaN or infinity has an infinite one.


def by_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    largest = x.abs().amax(1).double()
    scales = (largest / LARGEST).log2().ceil().clamp(min=-126).exp2().nan_to_num(torch.inf, torch.inf).float()
    return (x.float() / scales[:, None]).nan_to_num(0.0).to(E4M3).view(torch.uint8).contiguous(), scales


def by_columns(matrices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    whole = torch.cat([*matrices]).t()
    return by_rows(pad(whole, (0, -whole.shape[1] % MULTIPLE)))


def side_by_side(matrices: Sequence[Tensor], with_columns: bool) -> tuple[Tensor, ...]:
    whole = torch.cat([*matrices], 1)
    return *by_rows(whole), *(by_columns([whole]) if with_columns else ())


def product(left: Quantized, right: Quantized, bias: Tensor | None) -> Tensor:
    found = left.codes.view(E4M3).float() @ right.codes.view(E4M3).float().t()
    found = found * left.scales[:, None] * right.scales
    return (found if bias is None else found + bias).bfloat16()
