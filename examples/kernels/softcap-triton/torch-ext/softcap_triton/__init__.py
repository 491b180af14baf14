"""`cap * tanh(x / cap)`, as a source-only kernel: Triton on any GPU, and plain PyTorch on the CPU."""

from . import layers
from .function import softcap

__all__ = ["layers", "softcap"]
