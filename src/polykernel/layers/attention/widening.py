"""SDPA in fp32, on a CPU with no instructions for half precision. Its backward is then nine times as fast."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._compat.modes import has_function_modes, intercepted
from ...ops._context import autocast_dtype
from ...ops._gemm import is_slow
from ...ops.projection import has_kernel
from ...runtime import KERNEL_DTYPES
from ..calls import replayed
from .calls import attention_for, why_not_sdpa

LEAST_QUERIES = 32  # For fewer, widening a long cache would take longer.


def widening_attention_for(module: nn.Module, function: Any, mask: Any, query: Any) -> Any:
    """As `attention_for`."""
    attend = attention_for(module, function, mask)
    if is_compiling() or type(query) is not Tensor or not query.is_cpu:
        return attend
    return partial(_attend, module, function, attend, mask)


def _attend(module: nn.Module, function: Any, attend: Any, mask: Any, /, *args: Any, **options: Any) -> Any:
    if (dtype := replayed(module, "widening", _slow_dtype(function, mask, args[1:4], options))) is None:
        return attend(*args, **options)
    with torch.autocast("cpu", enabled=False):
        output, *rest = attend(args[0], *(x.to(dtype).float() for x in args[1:4]), *args[4:], **options)
    return output.to(dtype), *rest


def _slow_dtype(function: Any, mask: Any, tensors: Any, options: dict[str, Any]) -> torch.dtype | None:
    """The one that SDPA would run in, if it should not."""
    if [*map(type, tensors)] != [Tensor] * 3 or not is_slow(
        dtype := autocast_dtype(q := tensors[0]) or q.dtype
    ):
        return None
    if intercepted() or has_function_modes() or q.dim() != 4 or q.shape[2] < LEAST_QUERIES:
        return None
    dtypes = KERNEL_DTYPES if autocast_dtype(q) else (dtype,)
    if not has_kernel(q) or any(x.dtype not in dtypes for x in tensors):
        return None
    mask_dtype: Any = torch.bool if mask is None else getattr(mask, "dtype", None)
    others = {name: x for name, x in options.items() if name != "attention_mask"}
    return None if why_not_sdpa(function, mask_dtype, others) else dtype
