"""Which calls of linear layers multiply in FP8."""

from typing import Any

import torch
from torch import Tensor

from ..._compat.modules import children
from ...ops import fp8
from ...ops.projection import fp8 as groups
from ...ops.projection.core import Group

KIND = "fp8"


def is_fp8(layer: Any) -> bool:
    record = getattr(layer, "__dict__", {}).get("_polykernel")
    return record is not None and any(each.kind == KIND and each.replaced for each in record.outcomes)


def owner_of(layer: Any) -> Any:
    """The module with the entry, if any. PEFT may have wrapped it since."""
    if is_fp8(layer):
        return layer
    return base if is_fp8(base := children(layer).get("base_layer")) else None


def is_chosen(layer: Any, weight: Any) -> bool:
    return owner_of(layer) is not None and not any(size % fp8.MULTIPLE for size in weight.shape)


def why_not_fp8(group: Group, x: Tensor) -> str | None:
    if group.dtype is not torch.bfloat16:
        return "it does not compute in bf16"
    if not isinstance(group, groups.Fp8Group):
        return "its device or its weight's shape has no FP8 GEMM"
    return "it had too few tokens to gain" if x.shape[:-1].numel() < groups.LEAST_ROWS else None
