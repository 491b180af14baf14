"""Rounding a batch's number of tokens up to a bucket, so that one set of CUDA graphs serves many batches."""

import sys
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
    traced: Any = None  # A call from which the next one will capture them.
    repeats: int = 0
    needed: int = REPEATS
    misses: int = 0  # Calls that its graphs should have served, less those that they did.

    def miss(self) -> None:
        self.misses += 1
        if self.misses >= self.needed:
            self.graphs, self.misses = None, 0

    def back_off(self) -> None:
        self.repeats, self.needed = 0, self.needed * _BACK_OFF


class Buckets:
    def __init__(self) -> None:
        self.exact = Bucket()
        """For batches of one shape, which need no filler."""
        self.by_size: dict[tuple[int, int], Bucket] = {}
        """By their documents and their tokens."""
        self.latest_shape: tuple[int, ...] = ()

    def __iter__(self) -> Iterator[Bucket]:
        return iter((self.exact, *self.by_size.values()))

    def of(self, rows: int, count: int) -> Bucket:
        return self.by_size.setdefault((documents_for(rows), rounded(count)), Bucket())

    def size_for(self, shape: tuple[int, ...], count: int) -> int | None:
        """None while the device has not been waiting for the host, since filler would then cost time."""
        if _EXACT.is_on or torch.are_deterministic_algorithms_enabled() or sys.getprofile():
            return None
        (rows, length), exact = shape, self.exact.graphs and self.exact.graphs.slots[0].inputs[0].shape[:2]
        if count == rows * length and shape in (self.latest_shape, exact):
            return None
        own, size = self.of(rows, count), rounded(count)
        served = (key for key, bucket in self.by_size.items() if bucket.graphs or bucket.traced)
        captured = min(
            (each for n, each in served if n == documents_for(rows) and each >= size), default=None
        )
        if captured and (own.repeats < own.needed - 1 or own.repeats * (1 - size / captured) < _CAPTURE):
            return captured
        # One call with filler comes before the capture, to show that the device waits even so.
        return size if own.repeats >= own.needed - 2 else None


def documents_for(rows: int) -> int:
    """The rows, empty ones up to a power of two, and the filler."""
    return (1 << (rows - 1).bit_length()) + 1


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
