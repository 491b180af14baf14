"""Kernel repositories, in the format of Hugging Face's `kernels`."""

from .api import (
    get_kernel,
    get_kernel_variants,
    get_local_kernel,
    get_locked_kernel,
    has_kernel,
    install_kernel,
    load_kernel,
)
from .importer import get_loaded_kernels
from .resolution import VariantAccepted, VariantRejected

__all__ = [
    "VariantAccepted",
    "VariantRejected",
    "get_kernel",
    "get_kernel_variants",
    "get_loaded_kernels",
    "get_local_kernel",
    "get_locked_kernel",
    "has_kernel",
    "install_kernel",
    "load_kernel",
]
