"""Precompiled SPIR-V kernels on SYCL queues.

This folder imports nothing else of polykernel, since XPU variants of kernel repositories carry a copy of it.
"""

from .errors import SpirvError
from .module import Kernel, Module

__all__ = ["Kernel", "Module", "SpirvError"]
