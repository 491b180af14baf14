"""Finding the tokens that count. The GEMMs need their number on the host."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..._compat.tensors import assert_on_device
from .._context import runs_directly

IGNORED = -100


class AsyncCount:
    """Of a mask. What is queued before `wait` keeps the device busy during it."""

    def __init__(self, mask: Tensor) -> None:
        self.on_device = mask.sum()
        self._copy, self._copied = self.on_device.to("cpu", non_blocking=True), None
        if not mask.is_cpu:
            self._copied = torch.get_device_module(mask.device).current_stream(mask.device).record_event()

    def wait(self) -> int:
        if self._copied is not None and not self._copied.query():
            self._copied.synchronize()
        return int(self._copy)


class _Known(threading.local):
    bound: AsyncCount | None = None


KNOWN = _Known()


@contextmanager
def at_most(bound: AsyncCount) -> Iterator[None]:
    """For a caller who knows that no loss inside has more targets other than `IGNORED`."""
    before, KNOWN.bound = KNOWN.bound, bound
    try:
        yield
    finally:
        KNOWN.bound = before


def may_wait(target: Tensor) -> bool:
    """Whether the host may wait for the device, which it may not in a graph."""
    if not runs_directly([target]) or target.is_meta:
        return False
    capturing = getattr(torch.get_device_module(target.device), "is_current_stream_capturing", None)
    return capturing is None or not capturing()


def kept_first(is_kept: Tensor) -> Tensor:
    """The indices of all tokens, with those that count first."""
    return is_kept.view(torch.uint8).argsort(stable=True, descending=True)


def kept_tokens(target: Tensor, ignore_index: int) -> Tensor | None:
    """The indices of the tokens that count, and maybe of a few others. None stands for all."""
    if not may_wait(target):
        return None
    if KNOWN.bound is None or ignore_index != IGNORED:
        kept = (target != ignore_index).nonzero().squeeze(1)
        return kept if kept.shape != target.shape else None
    if (count := KNOWN.bound.wait()) >= len(target):
        return None
    order = kept_first(is_kept := target != ignore_index)
    first_left_out = order[count : count + 1]  # An index with no dimensions would be read on the host.
    assert_on_device(~is_kept[first_left_out], "the loss has more targets than its model had labels")
    return order[:count]
