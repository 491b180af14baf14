"""The most memory that a call holds at once, beyond what was held before it."""

from itertools import accumulate

import torch

from .._compat.profiler import cpu_allocations
from ..runtime.collector import gc_disabled
from .timing import Call


def peak_bytes(call: Call, device: torch.device) -> int | None:
    """Counted by torch's allocator, results included. None where the device's allocator keeps no count."""
    if device.type == "cpu":
        with gc_disabled():
            return max(accumulate(cpu_allocations(call), initial=0))
    module = torch.get_device_module(device)
    if not hasattr(module, "max_memory_allocated"):
        return None
    _drain_autograd(device)
    module.reset_peak_memory_stats(device)
    before = module.memory_allocated(device)
    with gc_disabled():
        call()
    return int(module.max_memory_allocated(device) - before)


def _drain_autograd(device: torch.device) -> None:
    """Its thread may still hold the last backward's tensors, whose release would hide as many new bytes."""
    with torch.inference_mode(False), torch.enable_grad():
        nothing = torch.empty(0, device=device, requires_grad=True)
        torch.autograd.grad(-nothing, nothing, nothing.detach())
