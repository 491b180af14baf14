"""Fused transformer kernels for PyTorch: the same results, sooner and in less memory."""

from . import hardware, nn, ops, optim
from .layers.device import CUDAProperties, Device, ROCMProperties
from .layers.inventory import get_kernelized_layers
from .layers.kernelize import kernelize, restore
from .layers.mapping import register_kernel_mapping, use_kernel_mapping
from .layers.marks import replace_kernel_forward_from_hub, use_kernel_forward_from_hub, use_kernelized_func
from .layers.mode import KernelizeFallback, Mode
from .layers.mxfp4 import mxfp4_config
from .layers.published import LayerRepository, LocalLayerRepository, LockedLayerRepository
from .layers.report import report
from .repos.api import (
    get_kernel,
    get_kernel_variants,
    get_local_kernel,
    get_locked_kernel,
    has_kernel,
    install_kernel,
    load_kernel,
)
from .repos.importer import get_loaded_kernels
from .repos.resolution import VariantAccepted, VariantRejected
from .runtime import use_backend

__all__ = [
    "CUDAProperties",
    "Device",
    "KernelizeFallback",
    "LayerRepository",
    "LocalLayerRepository",
    "LockedLayerRepository",
    "Mode",
    "ROCMProperties",
    "VariantAccepted",
    "VariantRejected",
    "get_kernel",
    "get_kernel_variants",
    "get_kernelized_layers",
    "get_loaded_kernels",
    "get_local_kernel",
    "get_locked_kernel",
    "hardware",
    "has_kernel",
    "install_kernel",
    "kernelize",
    "load_kernel",
    "mxfp4_config",
    "nn",
    "ops",
    "optim",
    "register_kernel_mapping",
    "replace_kernel_forward_from_hub",
    "report",
    "restore",
    "use_backend",
    "use_kernel_forward_from_hub",
    "use_kernel_mapping",
    "use_kernelized_func",
]
