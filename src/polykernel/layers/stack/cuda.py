"""What CUDA graphs need of the device."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..._compat.captures import capturing

_LASTING: list[Any] = []  # Graphs that keep the workspaces' pool alive, and are never replayed.
_RESERVED: dict[torch.device, int] = {}  # Before the latest capture emptied the allocator's cache.


def is_turned_off() -> bool:
    return os.environ.get("POLYKERNEL_CUDA_GRAPHS") == "0"


def has_graphs(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return (
        is_nvidia
        and device.index == torch.cuda.current_device()
        and torch.cuda.get_allocator_backend() == "native"
    )


class Recorder:
    """Its graphs share a pool."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def recording(self, graphs: list[Any]) -> Iterator[None]:
        """`torch.cuda.graph` would wait for the device and empty the allocator's cache each time."""
        graph = torch.cuda.CUDAGraph()
        with capturing():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                yield
            finally:
                graph.capture_end()
        graphs.append(graph)


@contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured."""
    _multiply(device)  # cuBLAS's handles cannot be made in a capture.
    torch.cuda.synchronize(device)
    _RESERVED[device] = torch.cuda.memory_reserved(device)
    torch.cuda.empty_cache()  # The graphs' pool takes the place of the activations that it has cached.
    try:
        with torch.cuda.stream(_stream(device)):
            # Graphs hold the address of cuBLAS's workspace, which torch.compile and others free. Made in a
            # pool that lasts and has no other use, its memory stays.
            with _workspace_recorder(device).recording(_LASTING):
                _multiply(device)
            yield
    finally:
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()  # No other stream could use what this one has cached.


def _multiply(device: torch.device) -> None:
    """With and without a bias, in this thread and in backward's: each has a workspace."""

    def layers(x: Tensor) -> Tensor:
        return torch.addmm(x[0], x, x).mm(x).tanh()

    x = torch.ones(16, 16, dtype=torch.float32, device=device, requires_grad=True)
    with torch.autocast("cuda", enabled=False):
        torch.autograd.grad(checkpoint(layers, x, use_reentrant=False, preserve_rng_state=False).sum(), x)


@cache
def _workspace_recorder(_: torch.device) -> Recorder:
    return Recorder()


@cache
def _stream(device: torch.device) -> Any:
    """One for all captures, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


def borrowed(x: Tensor, device: torch.device | None = None) -> Tensor:
    """A contiguous tensor's memory, which its pool may give to others. If pinned, a `device` can use it."""
    layout = {"shape": (x.nbytes,), "typestr": "|u1", "data": (x.data_ptr(), False), "version": 2}
    octets = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device=device or x.device)
    return octets.view(x.dtype).view(x.shape)


def mark(device: torch.device) -> Any:
    """Its `query` tells whether the device has come this far."""
    return torch.cuda.current_stream(device).record_event()


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0]


def has_room_to_grow(device: torch.device, factor: float) -> bool:
    """Whether the free memory would hold the steps' temporaries at that multiple, twice over."""
    peaks = torch.cuda.memory_reserved(device), torch.cuda.max_memory_allocated(device)
    return 2 * factor * (max(*peaks, _RESERVED.get(device, 0)) - used_bytes(device)) < free_bytes(device)


def used_bytes(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device)


def random_state(device: torch.device) -> Tensor:
    return _generator(device).get_state()


@contextmanager
def drawing_from(state: Tensor, device: torch.device) -> Iterator[None]:
    before = random_state(device)
    _generator(device).set_state(state)
    try:
        yield
    finally:
        _generator(device).set_state(before)


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index]
