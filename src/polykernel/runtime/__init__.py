"""Getting a kernel onto a device: the choice of backend, recorded programs, and their launch."""

from .backends import BACKENDS, KERNEL_DTYPES, Choice, choose_backend, use_backend, why_unavailable
