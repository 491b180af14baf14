"""A CUDA graph through the driver. torch's own locks the generator, which another thread may sample from."""

import ctypes
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..._compat import pools
from ..._compat.captures import capturing
from ...recognize.formulas import Refusal
from ...runtime.driver import cuda_driver
from ..stack import cuda
from .program import Program

_RELAXED = 2  # The mode of capture in which the allocator may call cudaMalloc.
_SPARE_POOLS = 2  # torch frees a released pool only when memory runs out, so a new graph takes an old one.
_NON_BLOCKING = 1


def has_graphs(device: torch.device) -> bool:
    return pools.AVAILABLE and cuda.has_graphs(device) and not torch.cuda.is_current_stream_capturing()


def to_host(x: Tensor) -> tuple[Tensor, Callable[[], object]]:
    """A copy, and what waits for it but not for any later work."""
    return x.to("cpu", non_blocking=True), waiting_for(x.device)


def waiting_for(device: torch.device) -> Callable[[], object]:
    """What waits for the work so far."""
    return (
        (lambda: None)
        if device.type == "cpu"
        else torch.cuda.current_stream(device).record_event().synchronize
    )


def shared_with_host(shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Integers in the host's memory, and as the device sees them. A copy would hold up the next step."""
    x = torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=device.type != "cpu")
    return x, x if device.type == "cpu" else cuda.borrowed(x, device)


class Graph:
    """Each capture replaces the one before, and reuses its memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._executable = device, ctypes.c_void_p()
        self._stream, self._workspaces, spare = _side_of(torch.cuda.current_stream(device))
        self._pool = _Pool(device)
        with suppress(IndexError):
            self._pool = spare.pop()
        weakref.finalize(self, _retire, self._executable, self._pool, spare).atexit = False

    def capture(self, program: Program, inputs: Mapping[object, Tensor]) -> list[Tensor]:
        """The tensors in which each replay leaves the outputs. Raises Refusal."""
        _destroy(self._executable)
        stream, graph = self._stream, ctypes.c_void_p()
        handle = ctypes.c_void_p(stream.cuda_stream)
        with capturing(), torch.cuda.stream(stream):
            # A thread's first call of cuBLAS makes its workspaces, whose addresses a graph holds.
            with self._workspaces.allocating():
                x = torch.empty(16, 16, dtype=torch.float32, device=self._device)
                torch.addmm(x[0], x, x).mm(x)
            with self._pool.allocating():
                _call("cuStreamBeginCapture_v2", handle, _RELAXED)
                try:
                    outputs = program.run(inputs)
                except torch.OutOfMemoryError:
                    raise
                except RuntimeError as error:
                    raise Refusal(f"its capture failed with {str(error).splitlines()[0]}") from None
                finally:
                    status = cuda_driver().cuStreamEndCapture(handle, ctypes.byref(graph))
        try:
            _check("cuStreamEndCapture", status)
            _call("cuGraphInstantiateWithFlags", ctypes.byref(self._executable), graph, ctypes.c_ulonglong(0))
        finally:
            cuda_driver().cuGraphDestroy(graph)
        return outputs

    def replay(self) -> None:
        _call(
            "cuGraphLaunch",
            self._executable,
            ctypes.c_void_p(torch.cuda.current_stream(self._device).cuda_stream),
        )


class _Pool:
    """Memory that no other work gets, even after its tensors have gone."""

    def __init__(self, device: torch.device) -> None:
        self._key, self._is_held = (device.index, torch.cuda.graph_pool_handle()), False

    @contextmanager
    def allocating(self) -> Iterator[None]:
        pools.begin(*self._key)
        try:
            yield
        finally:
            pools.end(*self._key)
            if self._is_held:
                pools.release(*self._key)
            else:
                weakref.finalize(self, partial(pools.release, *self._key)).atexit = False
            self._is_held = True


@cache
def _side_of(stream: Any) -> tuple[Any, _Pool, deque[_Pool]]:
    """For the graphs that replay on it: the stream of their capture, cuBLAS's workspaces, and spare pools."""
    # torch hands its streams out in turn, and the work of another user of this one would be captured.
    _call("cuStreamCreate", ctypes.byref(handle := ctypes.c_void_p()), _NON_BLOCKING)
    return (
        torch.cuda.ExternalStream(handle.value or 0, stream.device),
        _Pool(stream.device),
        deque(maxlen=_SPARE_POOLS),
    )


def _retire(executable: ctypes.c_void_p, pool: _Pool, spare: deque[_Pool]) -> None:
    _destroy(executable)
    spare.append(pool)


def _call(name: str, *args: Any) -> None:
    _check(name, getattr(cuda_driver(), name)(*args))


def _check(name: str, status: int) -> None:
    if status:
        raise Refusal(f"{name} failed with status {status}")


def _destroy(executable: ctypes.c_void_p) -> None:
    if executable.value:
        cuda_driver().cuGraphExecDestroy(executable)
    executable.value = None
