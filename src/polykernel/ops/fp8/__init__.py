"""GEMMs in E4M3 with a scale for each row on the left and each column on the right, outside autograd.

A scale cannot vary along the axis that is summed, so each of a layer's three GEMMs needs its own casts. One
call makes all that are due, since the host takes longer over a call than over its launches.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat.tensors import scaled_mm
from ...hardware import describe
from ...runtime.backends import kernel_backend
from ...runtime.plan import VECTOR_BYTES, backend_module
from ..activation.gating import Gating
from . import reference
from .reference import MULTIPLE, Quantized

__all__ = ["MULTIPLE", "Quantized", "for_backward", "for_forward", "for_gated", "has_fp8", "product"]


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and scaled_mm is not None and describe(device).has_fp8


def for_forward(x: Tensor, weights: Sequence[Tensor]) -> list[Quantized]:
    """The left operand `x`, and then each weight's transpose as a right one."""
    found = _casts(x).for_forward(x, weights)
    return [*zip(found[::2], found[1::2], strict=True)]


def for_gated(gating: Gating, factors: Sequence[Tensor], weight: Tensor) -> list[Quantized]:
    """`for_forward(gating(*factors), [weight])`, by a kernel that does not store the activation."""
    if (casts := _casts(factors[0])) is reference:
        return for_forward(gating(*factors), (weight,))
    codes, scales, *right = casts.for_gated(gating.formula, factors, weight)
    return [(codes, scales), (right[0], right[1])]


def for_backward(right: Sequence[Tensor], left: Sequence[Tensor], with_transpose: bool) -> list[Quantized]:
    """The `right` matrices one above the other; then any `left` ones side by side, and perhaps transposed.

    Zeros bring the height of the first, and the width of the last, to a MULTIPLE.
    """
    found = _casts(right[0]).for_backward(right, left, with_transpose)
    return [*zip(found[::2], found[1::2], strict=True)]


def product(
    left: Quantized,
    right: Quantized,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    *,
    is_fast: bool = False,
) -> Tensor:
    """`left @ right + bias` in bf16. One that `is_fast` sums in the tensor cores' own precision."""
    if bias is not None and (not bias.is_contiguous() or bias.data_ptr() % VECTOR_BYTES):
        bias = bias.clone(memory_format=torch.contiguous_format)  # torch passes on only its address.
    if not left[0].is_cuda:
        found = reference.product(left, right, bias)
        return found if out is None else out.copy_(found)
    operands = left[0], right[0], left[1], right[1], bias
    return scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=is_fast, out=out)  # type: ignore[no-any-return]


def _casts(x: Tensor) -> Any:
    return backend_module(__package__, "triton") if kernel_backend(x.device) == "triton" else reference
