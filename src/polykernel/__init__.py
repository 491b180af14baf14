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
from .runtime import use_backend

__all__ = [
    "CUDAProperties",
    "Device",
    "KernelizeFallback",
    "Mode",
    "ROCMProperties",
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
