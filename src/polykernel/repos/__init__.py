"""Kernel repositories, in the format of Hugging Face's `kernels`."""

from .api import get_local_kernel
from .importer import get_loaded_kernels

__all__ = ["get_loaded_kernels", "get_local_kernel"]
