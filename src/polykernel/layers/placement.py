"""Where each module's tensors are."""

from itertools import chain

import torch
from torch import nn

from .._compat.modules import ACCELERATE_HOOK

Placement = tuple[torch.device, torch.dtype]


def placements(model: nn.Module) -> dict[nn.Module, Placement]:
    """The device and dtype of each module's first floating-point tensor, or else of its parent's.

    Where Accelerate keeps that tensor elsewhere between calls, the device is the one that it runs on.
    """
    found: dict[nn.Module, Placement] = {}
    _visit(model, (torch.get_default_device(), torch.get_default_dtype()), None, found)
    return found


def _visit(
    module: nn.Module, inherited: Placement, runs_on: torch.device | None, found: dict[nn.Module, Placement]
) -> None:
    runs_on = _execution_device(module) or runs_on
    tensors = (x for x in chain(module.parameters(), module.buffers()) if x.dtype.is_floating_point)
    device, dtype = next(((tensor.device, tensor.dtype) for tensor in tensors), inherited)
    if device.type == "meta":
        device = runs_on or next(filter(None, map(_execution_device, module.modules())), device)
    found[module] = device, dtype
    for child in module.children():
        if child not in found:
            _visit(child, found[module], runs_on, found)


def _execution_device(module: nn.Module) -> torch.device | None:
    hook = vars(module).get(ACCELERATE_HOOK)
    devices = (getattr(part, "execution_device", None) for part in getattr(hook, "hooks", [hook]))
    return next((torch.device(device) for device in devices if device is not None), None)
