"""When an MLP runs a tile of tokens at a time."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

# Of each tensor of the MLP's inner width, of which backward holds six. GEMMs of this size fill any chip.
TILE_ELEMENTS = 2**27
_HELD, _FEWEST_ROWS = 6, 128
_SHARE_OF_DEVICE = 1 / 16


def tile_for(module: Any, gate: Any, x: Tensor) -> int:
    """Its rows, or 0 for no tiles. Free memory has no say, or rounding would differ from run to run."""
    width = gate.__dict__.get("out_features", 0)
    if x.is_nested or not x.dim() or (elements := x.shape[:-1].numel() * width) <= TILE_ELEMENTS:
        return 0
    offload = getattr(getattr(module.__dict__.get("_polykernel"), "request", None), "offload", None)
    if offload is None:
        offload = _HELD * elements * x.element_size() > _SHARE_OF_DEVICE * device_bytes(x.device)
    count = -(-elements // TILE_ELEMENTS)
    return -(-elements // (width * count * _FEWEST_ROWS)) * _FEWEST_ROWS if offload else 0


@cache
def device_bytes(device: torch.device) -> float:
    """Infinite for the CPU, and where torch does not tell."""
    vendor = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
    describe = getattr(vendor, "get_device_properties", None)
    return getattr(describe and describe(device), "total_memory", torch.inf)
