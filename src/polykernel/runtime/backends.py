"""Which backend serves a tensor, and why."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ..hardware import architecture, capability, device_kind, vendor_of
from ..hardware.gpus import FIRST_WITH_MMA
from . import cpu, triton_support
from .spirv.source import SyclSource

BACKENDS = ("triton", "cpu", "sycl", "reference")
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
GROUPED_GEMMS = ("moe", "grouped_matmul", "expert_product")
# They have no kernels of ours, and get the backend "torch" whichever of ours is forced.
ON_TORCHS_KERNELS = ("varlen_attention", "varlen_attention_backward")

# Not thread-local: autograd recomputes checkpointed layers on its own threads, and must choose alike.
forced: str | None = None
# By the name of each operator that has SYCL kernels.
sycl_sources: dict[str, SyclSource] = {}


@dataclass(frozen=True)
class Choice:
    """A backend, and the reason whenever it stands in for another."""

    backend: str
    reason: str = ""


def choose_backend(device: torch.device, dtypes: Iterable[torch.dtype], operator: str = "") -> Choice:
    """The backend for tensors of `dtypes` on `device`. Raises if `use_backend` forces one that cannot run.

    Without an `operator`'s name it is never SYCL, which serves only some.
    """
    if forced == "reference":
        return Choice("reference", 'use_backend("reference") is in force')
    dtypes = tuple(dtypes)
    obstacles = [f"there are no kernels for {dtype}" for dtype in dtypes if dtype not in KERNEL_DTYPES]
    if forced == "sycl" and operator not in sycl_sources:
        obstacles.append("only the activations have SYCL kernels")
    if operator in ON_TORCHS_KERNELS and not obstacles:
        return _torchs_kernels(device)
    backend, unbuilt = forced or default_backend(device), None
    if device.type == "xpu" and operator in sycl_sources and not (forced or obstacles):
        unbuilt = sycl_sources[operator].missing(device)
        backend = backend if unbuilt else "sycl"
    obstacle = obstacles[0] if obstacles else why_unavailable(backend, device)
    if obstacle is None and operator in GROUPED_GEMMS and torch.float16 in dtypes and not forced:
        obstacle = _why_no_tensor_cores(device)
    if obstacle is None:
        return Choice(backend, unbuilt or "")
    if forced and device.type != "meta":
        raise RuntimeError(f"use_backend({forced!r}) cannot run this call: {obstacle}")
    return Choice("reference", f"{obstacle}. And {unbuilt}" if unbuilt else obstacle)


def backward_backend(device: torch.device, dtypes: Iterable[torch.dtype], operator: str = "") -> str:
    """It never raises, as forward has run. The SYCL kernels have no backward."""
    if not all(dtype in KERNEL_DTYPES for dtype in dtypes):
        return "reference"
    if operator in ON_TORCHS_KERNELS:
        return _torchs_kernels(device).backend
    return "reference" if why_unavailable(backend := kernel_backend(device), device) else backend


def kernel_backend(device: torch.device) -> str:
    """The backend for work that is bound to kernels already, such as the backward of a call that ran them."""
    return forced if forced in ("triton", "cpu") else default_backend(device)


def default_backend(device: torch.device) -> str:
    vendor = vendor_of(device)
    return "triton" if device.type != "cpu" and vendor is not None and vendor.describe is not None else "cpu"


def own_operators(device: torch.device) -> Mapping[str, Callable[..., Any]]:
    """The vendor's own implementations, which `use_backend` sets aside."""
    vendor = vendor_of(device)
    return {} if vendor is None or forced else vendor.operators


def why_unavailable(backend: str, device: torch.device) -> str | None:
    """What keeps `backend` from running on `device`, with the remedy if there is one. None if it can run."""
    if backend == "reference":
        return None
    if backend == "sycl":
        if device.type != "xpu":
            return f"the SYCL kernels are for Intel GPUs, and cannot read {device.type} tensors"
        return next(filter(None, (source.missing(device) for source in sycl_sources.values())), None)
    if device.type != "cpu" and default_backend(device) != "triton":
        return f"there are no kernels for {device.type} tensors"
    if backend == "cpu":
        return cpu.missing() if device.type == "cpu" else f"the C++ kernels cannot read {device.type} tensors"
    if device.type == "cpu" and not interpreting():
        return "Triton needs a GPU, or TRITON_INTERPRET=1 set before it is imported"
    if (obstacle := _why_no_triton()) or interpreting():
        return obstacle
    return triton_support.why_not_on(device, architecture(device))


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
    for_gpus = name in ("triton", "sycl")
    accelerator = torch.accelerator.current_accelerator(check_available=True) if for_gpus else None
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


def _torchs_kernels(device: torch.device) -> Choice:
    return Choice("reference", "meta tensors have no values") if device.type == "meta" else Choice("torch")


def _why_no_tensor_cores(device: torch.device) -> str | None:
    if device_kind(device) == "cuda" and (found := capability(device)) and found < FIRST_WITH_MMA:
        return f"on sm_{found}, torch's fp16 GEMMs use tensor cores, and Triton's do not"
    return None


@cache
def _why_no_triton() -> str | None:
    try:
        import triton.language  # noqa: F401  # Any folder named triton imports.
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        return f"Triton cannot be imported ({error}); install the Triton that belongs to your build of torch"
    return None
