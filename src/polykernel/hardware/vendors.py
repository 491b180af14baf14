"""From a torch device to its vendor's description of it."""

from functools import cache

import torch

from .chips import INTERPRETER, Chip, amd_chip, ascend_chip, intel_chip, nvidia_chip

FEWEST_ASCEND_CORES = 40


def device_kind(device: torch.device) -> str:
    """The device's type, except that AMD's GPUs, which torch calls "cuda", are "rocm"."""
    return "rocm" if device.type == "cuda" and torch.version.hip else device.type


def capability(device: torch.device) -> int | None:
    """The compute capability as one number (90 for 9.0), or None where there is no such device."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@cache
def describe(device: torch.device) -> Chip:
    """The chip that Triton kernels are planned for when their tensors are on `device`."""
    kind = device_kind(device)
    if kind == "cpu":
        return INTERPRETER
    if kind not in ("cuda", "rocm", "xpu", "npu"):
        raise ValueError(f"there is no description of {kind} devices")
    properties = torch.get_device_module(device).get_device_properties(device)
    if kind == "cuda":
        cores, shared_bytes = properties.multi_processor_count, properties.shared_memory_per_block_optin
        return nvidia_chip(properties.name, cores, shared_bytes, 10 * properties.major + properties.minor)
    if kind == "rocm":
        return amd_chip(properties.name, properties.multi_processor_count, properties.warp_size)
    if kind == "xpu":
        return intel_chip(properties.name, properties.gpu_subslice_count)
    return ascend_chip(properties.name, getattr(properties, "vector_core_num", FEWEST_ASCEND_CORES))
