"""Finding the tokens that are not ignored, for which the host must wait for the device."""

import torch
from torch import Tensor

from .._context import runs_directly


def may_wait(target: Tensor) -> bool:
    """Not in a graph."""
    if not runs_directly([target]) or target.is_meta:
        return False
    capturing = getattr(torch.get_device_module(target.device), "is_current_stream_capturing", None)
    return capturing is None or not capturing()


def kept_tokens(target: Tensor, ignore_index: int) -> Tensor | None:
    """The places of the tokens that count. None if all do, or if the host may not wait."""
    if not may_wait(target):
        return None
    kept = (target != ignore_index).nonzero().squeeze(1)
    return kept if kept.shape != target.shape else None


class Search:
    """`kept_tokens` in two steps. What is queued between them keeps the device busy during the wait."""

    def __init__(self, target: Tensor, ignore_index: int) -> None:
        is_kept = target != ignore_index
        self.count = is_kept.sum()
        self._copy, self._copied = self.count.to("cpu", non_blocking=True), None
        if not target.is_cpu:
            self._copied = torch.get_device_module(target.device).current_stream(target.device).record_event()
        self.order = is_kept.view(torch.uint8).argsort(stable=True, descending=True)
        """The places of all tokens, with those that count first."""

    def wait(self) -> int:
        """How many count."""
        if self._copied is not None:
            self._copied.synchronize()
        return int(self._copy)
