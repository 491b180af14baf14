"""Fused transformer kernels for PyTorch: the same results, sooner and in less memory."""

from . import hardware, nn, ops
from .layers import (
    CUDAProperties,
    Device,
    KernelizeFallback,
    Mode,
    ROCMProperties,
    kernelize,
    register_kernel_mapping,
    replace_kernel_forward_from_hub,
    report,
    restore,
    use_kernel_forward_from_hub,
    use_kernel_mapping,
)
from .repos import get_loaded_kernels, get_local_kernel
from .runtime import use_backend

__all__ = [
    "CUDAProperties",
    "Device",
    "KernelizeFallback",
    "Mode",
    "ROCMProperties",
    "get_loaded_kernels",
    "get_local_kernel",
    "hardware",
    "kernelize",
    "nn",
    "ops",
    "register_kernel_mapping",
    "replace_kernel_forward_from_hub",
    "report",
    "restore",
    "use_backend",
    "use_kernel_forward_from_hub",
    "use_kernel_mapping",
]
