"""Repairs to Triton's interpreter."""

from functools import cache
from typing import Any

import torch


@cache
def fix_bfloat16() -> None:
    """The interpreter truncates when it converts to bf16; make it round as hardware does."""
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    original = interpreter._convert_float

    def convert(values: Any, source: Any, target: Any, rounding: Any) -> Any:
        values = np.ascontiguousarray(values)
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.tensor(values.view(np.float32)).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return values.view(np.uint16).astype(np.uint32) << 16
        return original(values, source, target, rounding)

    interpreter._convert_float = convert
