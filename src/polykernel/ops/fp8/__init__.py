"""GEMMs in E4M3 with a scale for each row on the left and each column on the right, outside autograd.

A scale cannot vary along the axis that is summed, so each of a layer's three GEMMs needs its own casts.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat.tensors import scaled_mm
from ...hardware import describe
from ...runtime.backends import kernel_backend
from .._plans import kernels_for
from . import reference
from .reference import MULTIPLE, Quantized

__all__ = ["MULTIPLE", "Quantized", "by_columns", "by_rows", "has_fp8", "product", "side_by_side"]


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and scaled_mm is not None and describe(device).has_fp8


def by_rows(x: Tensor, *, transposed: bool = False) -> Quantized:
    """A left operand, or if `transposed` the right one `x.T`."""
    return Quantized(*_casts(x).by_rows(x, transposed))


def by_columns(*matrices: Tensor) -> Quantized:
    """A right operand: the matrices, one above the other. Zeros bring its height to a MULTIPLE."""
    return Quantized(*_casts(matrices[0]).by_columns(matrices))


def side_by_side(matrices: Sequence[Tensor], *, with_transpose: bool) -> tuple[Quantized, Quantized | None]:
    """Left operands: the joined matrices, and their transpose, with zeros as `by_columns` has them."""
    if len(matrices) == 1 and not with_transpose:
        return by_rows(matrices[0]), None
    found = _casts(matrices[0]).side_by_side(matrices, with_transpose)
    return Quantized(*found[:2]), Quantized(*found[2:]) if with_transpose else None


def product(
    left: Quantized,
    right: Quantized,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    *,
    is_fast: bool = False,
) -> Tensor:
    """`left @ right + bias` in bf16. One that `is_fast` sums in the tensor cores' own precision."""
    if not left.codes.is_cuda:
        found = reference.product(left, right, bias)
        return found if out is None else out.copy_(found)
    operands = left.codes, right.codes, left.scales, right.scales, bias
    return scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=is_fast, out=out)  # type: ignore[no-any-return]


def _casts(x: Tensor) -> Any:
    return kernels_for(__package__, x.device) if kernel_backend(x.device) == "triton" else reference
