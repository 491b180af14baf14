"""Which backend serves a tensor, and why."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ..hardware import capability, device_kind, vendor_of
from . import cpu

BACKENDS = ("triton", "cpu", "sycl", "reference")
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
OLDEST_NVIDIA_CAPABILITY = 80

# Not thread-local: autograd recomputes checkpointed layers on its own threads, and must choose alike.
forced: str | None = None


@dataclass(frozen=True)
class Choice:
    """A backend, and the reason whenever it is the reference."""

    backend: str
    reason: str = ""


def choose_backend(device: torch.device, dtypes: Iterable[torch.dtype]) -> Choice:
    """The backend for tensors of `dtypes` on `device`. Raises if `use_backend` forces one that cannot run."""
    if forced == "reference":
        return Choice("reference", 'use_backend("reference") is in force')
    obstacles = [f"there are no kernels for {dtype}" for dtype in dtypes if dtype not in KERNEL_DTYPES]
    backend = forced or default_backend(device)
    obstacle = obstacles[0] if obstacles else why_unavailable(backend, device)
    if obstacle is None:
        return Choice(backend)
    if forced and device.type != "meta":
        raise RuntimeError(f"use_backend({forced!r}) cannot run this call: {obstacle}")
    return Choice("reference", obstacle)


def kernel_backend(device: torch.device) -> str:
    """The backend for work that is bound to kernels already, such as the backward of a call that ran them."""
    return forced if forced and forced != "reference" else default_backend(device)


def default_backend(device: torch.device) -> str:
    return "triton" if is_triton_device(device) else "cpu"


def is_triton_device(device: torch.device) -> bool:
    vendor = vendor_of(device)
    return device.type != "cpu" and vendor is not None and vendor.describe is not None


def own_operators(device: torch.device) -> Mapping[str, Callable[..., Any]]:
    """The vendor's own implementations, which `use_backend` sets aside."""
    vendor = vendor_of(device)
    return {} if vendor is None or forced else vendor.operators


def why_unavailable(backend: str, device: torch.device) -> str | None:
    """What keeps `backend` from running on `device`, with the remedy if there is one. None if it can run."""
    if backend == "reference":
        return None
    if backend == "sycl":
        return "this build has no SYCL kernels; Intel GPUs use the Triton kernels"
    if device.type != "cpu" and not is_triton_device(device):
        return f"there are no kernels for {device.type} tensors"
    if backend == "cpu":
        return cpu.missing() if device.type == "cpu" else f"the C++ kernels cannot read {device.type} tensors"
    if device.type == "cpu" and not interpreting():
        return "Triton needs a GPU, or TRITON_INTERPRET=1 set before it is imported"
    if device_kind(device) == "cuda" and (found := capability(device)) and found < OLDEST_NVIDIA_CAPABILITY:
        return f"Triton needs compute capability 8.0 or newer, and this GPU has {found / 10}"
    return _why_no_triton()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run every operator on one backend, in all threads, and raise where it cannot run.

    >>> from polykernel import ops
    >>> with use_backend("reference"):
    ...     ops.silu(torch.zeros(2))
    tensor([0., 0.])
    """
    global forced
    if name not in BACKENDS:
        raise ValueError(f"name must be one of {', '.join(BACKENDS)}; got {name!r}")
    accelerator = torch.accelerator.current_accelerator(check_available=True) if name == "triton" else None
    if obstacle := why_unavailable(name, accelerator or torch.device("cpu")):
        raise RuntimeError(f"use_backend({name!r}) cannot run: {obstacle}")
    previous, forced = forced, name
    try:
        yield
    finally:
        forced = previous


def interpreting() -> bool:
    """Whether Triton runs kernels in its interpreter, which also accepts CPU tensors."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@cache
def _why_no_triton() -> str | None:
    try:
        import triton  # noqa: F401
    except ImportError as error:
        return f"Triton cannot be imported ({error}); install the Triton that belongs to your build of torch"
    return None
