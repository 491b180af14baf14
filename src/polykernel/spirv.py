"""Load precompiled SPIR-V kernels, and launch them on Intel GPUs."""

from .runtime.spirv import Kernel, Module, SpirvError

__all__ = ["Kernel", "Module", "SpirvError"]
