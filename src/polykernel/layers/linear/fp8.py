"""Which calls of linear layers multiply in FP8."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.modules import children
from ...ops.projection import fp8 as groups
from ...ops.projection.core import Group

KIND = "fp8"
FEW_TOKENS = "it had too few tokens to gain"


def is_fp8(layer: Any) -> bool:
    record = getattr(layer, "__dict__", {}).get("_polykernel")
    for each in record.outcomes if record is not None else ():
        if each.kind == KIND:
            return each.replaced  # type: ignore[no-any-return]
    return False


def owner_of(layer: Any) -> Any:
    """The module with the entry, if any. Under adapters it is the base layer."""
    base = layer if type(layer) is nn.Linear else children(layer).get("base_layer", layer)
    return base if is_fp8(base) else None


def is_few(x: Tensor) -> bool:
    return x.shape[:-1].numel() < groups.LEAST_ROWS


def has_few_tokens(layers: Sequence[Any], x: Any) -> bool:
    """For plain layers this settles a call, in a fraction of the time that making a `Group` takes."""
    is_plain = type(x) is Tensor and not x.is_nested and {*map(type, layers)} == {nn.Linear}
    return is_plain and is_few(x)


def why_not_fp8(group: Group, rows: int) -> str | None:
    if group.dtype is not torch.bfloat16:
        return "it does not compute in bf16"
    if not isinstance(group, groups.Fp8Group):
        return "its device or its weight's shape has no FP8 GEMM"
    return FEW_TOKENS if rows < groups.LEAST_ROWS else None
