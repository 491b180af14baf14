"""Keeping checkpoints on the host. The copies run on a second stream, beside the layers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from ..._compat.autograd import may_hook_saved_tensors, saved_tensors_hooks
from ..._compat.modes import intercepted
from ..._compat.versions import have_changed, version_of
from ...ops._context import may_wait
from ..calls import count_call, count_fallback
from ..linear.tiles import device_bytes
from ..overwritten import CHANGED
from ..record import Outcome, Record
from .pinned import CHUNK_BYTES, PinnedPool

KIND = "offload"
_ENTRY = Outcome(KIND, True, "its layers' checkpoints wait on the host", by_a_call=True)
_HOST_IS_FULL = "the host had no memory to spare"
_SHARE_OF_FREE, _SHARE_OF_DEVICE = 1 / 10, 1 / 200  # Below the second, it is not worth asking for the first.


@contextmanager
def offloading(
    stack: nn.Module, record: Record, layers: Sequence[nn.Module], given: Mapping[Any, Any]
) -> Iterator[None]:
    if (device := _crowded_device(stack, record, layers, given)) is None:
        yield
        return
    if (pool := record.resources.get((KIND, device))) is None:
        with torch.accelerator.device_index(device.index):
            pool = record.resources[KIND, device] = PinnedPool(device)
    record.add(_ENTRY)
    hooks = _Hooks(pool)
    try:
        with torch.autograd.graph.saved_tensors_hooks(hooks.pack, _unpack):
            yield
    finally:
        hooks.finish()
    count_fallback(stack, KIND, _HOST_IS_FULL) if hooks.lacked_room else count_call(stack, KIND)


def has_own_memory(device: torch.device) -> bool:
    if device_bytes(device) == torch.inf:
        return False
    return not getattr(torch.get_device_module(device).get_device_properties(device), "is_integrated", False)


def _crowded_device(
    stack: nn.Module, record: Record, layers: Sequence[nn.Module], given: Mapping[Any, Any]
) -> torch.device | None:
    wanted = record.request and record.request.offload
    count = sum(bool(layer.training and layer.__dict__.get("gradient_checkpointing")) for layer in layers)
    inputs = (given.get(name) for name in ("inputs_embeds", "hidden_states", "input_ids", 0))
    x = next((each for each in inputs if each is not None), None)
    if wanted is False or not count or type(x) is not Tensor or not has_own_memory(device := x.device):
        return None
    # Hooks that are there already may be another library's offloading.
    if saved_tensors_hooks(False) or not may_hook_saved_tensors() or intercepted() or not may_wait(x):
        return None
    if wanted:
        return device
    width = getattr(getattr(stack, "config", None), "hidden_size", 0)
    size = x.nbytes if x.is_floating_point() else x.numel() * width * next(stack.parameters()).element_size()
    if count * size < _SHARE_OF_DEVICE * (total := device_bytes(device)):
        return None
    free = total - torch.get_device_module(device).memory_allocated(device)
    return device if count * size > _SHARE_OF_FREE * free else None


class _Saved:
    """Hooks turn autograd's check of versions off, so this makes it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Any = tensor.detach()
        self.witness, self.versions = self.tensor, [version_of(tensor)]

    def get(self) -> Tensor:
        return self.tensor  # type: ignore[no-any-return]


class _Offloaded(_Saved):
    """`tensor` is None while only the host has it. Its memory is never freed while a copy is under way."""

    _copied: Any = None

    def __init__(self, tensor: Tensor, pool: PinnedPool, chunks: list[Tensor], earlier: Any) -> None:
        self._pool, self._chunks, self._earlier = pool, chunks, earlier and ref(earlier)
        super().__init__(tensor)
        self._like, self.witness = (tensor.shape, tensor.dtype), tensor.detach()
        self.witness.data = tensor.new_empty(0)  # It keeps the version, and no memory.
        self._vendor = torch.get_device_module(pool.device)
        self._copy(to_host=True)

    def leave_device(self) -> None:
        self._wait()
        self.tensor = None

    def fetch(self) -> None:
        if self.tensor is None:
            self.tensor = torch.empty(self._like[0], dtype=self._like[1], device=self._pool.device)
            self._copy(to_host=False)

    def get(self) -> Tensor:
        self.fetch()
        tensor = self.tensor
        self.leave_device()
        if self._earlier and (earlier := self._earlier()) is not None:
            earlier.fetch()
        return tensor  # type: ignore[no-any-return]

    def _copy(self, *, to_host: bool) -> None:
        parts, stream = self.tensor.view(-1).view(torch.uint8).split(CHUNK_BYTES), self._pool.stream
        self._user = self._vendor.current_stream(self._pool.device)
        stream.wait_stream(self._user)
        with self._vendor.stream(stream):
            for part, chunk in zip(parts, self._chunks, strict=True):
                target, source = (chunk[: len(part)], part) if to_host else (part, chunk[: len(part)])
                target.copy_(source, non_blocking=True)
        self._copied = stream.record_event()

    def _wait(self) -> None:
        """`record_stream` would keep the memory for as long as the host is ahead of the device."""
        if self._copied is not None:
            for stream in {self._user, self._vendor.current_stream(self._pool.device)}:
                stream.wait_event(self._copied)
            self._copied = None

    def __del__(self) -> None:
        if self._copied is not None:
            self._user.wait_event(self._copied)
        self._pool.free += self._chunks


class _Hooks:
    def __init__(self, pool: PinnedPool) -> None:
        self._pool, self.lacked_room = pool, False
        self._latest: _Offloaded | None = None

    def pack(self, x: Tensor) -> _Saved:
        is_hidden = type(x) is Tensor and x.requires_grad and x.dim() > 2 and x.device == self._pool.device
        if not (is_hidden and x.layout is torch.strided and x.is_contiguous() and x.numel()):
            return _Saved(x)
        if (chunks := self._pool.take(x.nbytes)) is None:
            self.lacked_room = True
            return _Saved(x)
        if self._latest is not None:
            self._latest.leave_device()
        self._latest = _Offloaded(x, self._pool, chunks, self._latest)
        return self._latest

    def finish(self) -> None:
        """The last one stays on the device, since backward begins with it."""
        self._latest = None


def _unpack(saved: _Saved) -> Tensor:
    if have_changed([saved.witness], saved.versions):
        raise RuntimeError(CHANGED)
    return saved.get()
