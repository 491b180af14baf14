"""torch's private memory pools, for a CUDA graph that torch does not capture. Without them there is none."""

from typing import Any

import torch

from . import private

# A build without CUDA has no such names. Each `begin` holds the pool until one `release`.
_FOUND: list[Any] = [
    private(f"torch._C:_cuda_{name}", None) if torch.version.cuda else None
    for name in ("beginAllocateCurrentStreamToPool", "endAllocateToPool", "releasePool")
]
begin, end, release = _FOUND
AVAILABLE = all(_FOUND)
