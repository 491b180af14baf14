"""The most memory that a call holds at once, beyond what was held before it."""

from itertools import accumulate
from typing import Any

import torch
from torch._C._autograd import _disable_profiler_legacy, _enable_profiler_legacy
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

from .clocks import Call
from .turns import no_collection


def peak_bytes(call: Call, device: torch.device) -> int | None:
    """Counted by torch's allocator, results included. None where the device's allocator keeps no count."""
    if device.type == "cpu":
        return _cpu_peak_bytes(call)
    module = torch.get_device_module(device)
    if not hasattr(module, "max_memory_allocated"):
        return None
    _drain_autograd(device)
    module.reset_peak_memory_stats(device)
    before = module.memory_allocated(device)
    with no_collection():
        call()
    return int(module.max_memory_allocated(device) - before)


def _drain_autograd(device: torch.device) -> None:
    """Its thread may still hold the last backward's tensors, whose release would hide as many new bytes."""
    with torch.inference_mode(False), torch.enable_grad():
        nothing = torch.empty(0, device=device, requires_grad=True)
        torch.autograd.grad(-nothing, nothing, nothing.detach())


def _cpu_peak_bytes(call: Call) -> int:
    # The CPU allocator reports only to a profiler. This one, unlike Kineto, prints nothing.
    shapes, memory, stacks, flops, modules = False, True, False, False, False
    config = ProfilerConfig(ProfilerState.CPU, shapes, memory, stacks, flops, modules, _ExperimentalConfig())
    _enable_profiler_legacy(config)
    try:
        call()
    finally:
        threads: Any = _disable_profiler_legacy()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    events.sort(key=lambda event: event.start_us())
    return max(accumulate((int(event.cpu_memory_usage()) for event in events), initial=0))
