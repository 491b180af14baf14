"""Rounding a batch's number of tokens up to a bucket, so that one set of CUDA graphs serves many batches."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

# Alike calls before the first capture. Each further one needs four times as many, so that few are wasted.
REPEATS, _BACK_OFF = 3, 4
_CAPTURE = 6  # Its cost, in replayed calls. A larger bucket serves until it has wasted as much.
LEAST_STEP = 128


@dataclass(eq=False)
class Bucket:
    """The graphs for one size, and how many calls in a row have wanted them."""

    graphs: Any = None
    repeats: int = 0
    needed: int = REPEATS
    misses: int = 0  # Calls in a row that its graphs should have served.

    def miss(self) -> None:
        self.misses += 1
        if self.misses >= self.needed:
            self.graphs, self.misses = None, 0

    def back_off(self) -> None:
        self.repeats, self.needed = 0, self.needed * _BACK_OFF


class Buckets(dict[int, Bucket]):
    def of(self, count: int) -> Bucket:
        return self.setdefault(rounded(count), Bucket())

    def size_for(self, count: int) -> int | None:
        """None while the device has not been waiting for the host, since filler would then cost time."""
        if _EXACT.is_on or torch.are_deterministic_algorithms_enabled():
            return None
        own, size = self.of(count), rounded(count)
        captured = min(
            (each for each, bucket in self.items() if each >= size and bucket.graphs), default=None
        )
        if captured and (own.repeats < own.needed - 1 or own.repeats * (1 - size / captured) < _CAPTURE):
            return captured
        # One call with filler comes before the capture, to show that the device waits even so.
        return size if own.repeats >= own.needed - 2 else None


def rounded(count: int) -> int:
    """Four sizes to each power of two."""
    step = max(LEAST_STEP, 1 << max(count.bit_length() - 3, 0))
    return -(-count // step) * step


class _Exact(threading.local):
    is_on = False


_EXACT = _Exact()


@contextmanager
def without_filler() -> Iterator[None]:
    """For calls that must round alike: a GEMM with more rows may sum in another order."""
    before, _EXACT.is_on = _EXACT.is_on, True
    try:
        yield
    finally:
        _EXACT.is_on = before
