"""Timing calls. Implementations are interleaved, so that the machine's other load slows them all alike."""

import gc
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import repeat
from time import perf_counter

import torch

from ..runtime.collector import gc_disabled
from .devices import synchronize
from .errors import reason_of

OURS, EAGER, COMPILE, LIGER, CHUNKED = "polykernel", "eager", "compile", "liger", "chunked"

Call = Callable[[], object]
Clock = Callable[[Call, int, torch.device], float]
Progress = Callable[[str], None]
PROGRESS_SECONDS = 5


def silent(message: str) -> None:
    """Reports no progress."""


def throttled(progress: Progress, template: str) -> Callable[[int], None]:
    """Reports a count, in `template`, at first and then every few seconds."""
    due = 0.0

    def report(count: int) -> None:
        nonlocal due
        if perf_counter() >= due:
            progress(template.format(count))
            due = perf_counter() + PROGRESS_SECONDS

    return report


def wall_seconds(call: Call, count: int, device: torch.device) -> float:
    """For one of `count` calls, by the host's clock, between two synchronisations."""
    synchronize(device)
    start = perf_counter()
    for _ in repeat(None, count):
        call()
    synchronize(device)
    return (perf_counter() - start) / count


def steady_seconds(call: Call, count: int, device: torch.device) -> float:
    """After one more call, untimed, which fills a CPU's caches or an accelerator's queue.

    Host time counts wherever it leaves the device waiting, as it would in a model.
    """
    if device.type in ("cpu", "mps"):
        call()
        return wall_seconds(call, count, device)
    module = torch.get_device_module(device)
    start, end = module.Event(enable_timing=True), module.Event(enable_timing=True)
    synchronize(device)
    call()
    start.record()
    for _ in repeat(None, count):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000 / count


class RoundRobin:
    """Keeps the reason why a contender dropped out. The failure of an `essential` one is raised."""

    def __init__(self, *essential: str) -> None:
        self.essential = essential
        self.failures: dict[str, str] = {}

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if name in self.essential:
                raise
            self.failures[name] = reason_of(error)

    def run(
        self,
        timers: Mapping[str, Callable[[], float]],
        min_rounds: int,
        max_rounds: int,
        seconds: float,
        on_round: Callable[[int], None] | None = None,
    ) -> dict[str, list[float]]:
        """The times that each timer returned, round by round, until `seconds` have passed."""
        times: dict[str, list[float]] = {name: [] for name in timers}
        deadline = perf_counter() + seconds
        with gc_disabled():
            for index in range(max_rounds):
                if index >= min_rounds and perf_counter() > deadline:
                    break
                gc.collect(generation=0)
                if on_round:
                    on_round(index + 1)
                for name in _order([name for name in timers if name not in self.failures], index):
                    with self.attempt(name):
                        times[name].append(timers[name]())
        return {name: taken for name, taken in times.items() if name not in self.failures}


def spread(times: Sequence[float]) -> float:
    """The interquartile range over the median: a smaller difference may be noise."""
    if len(times) < 2:
        return 0.0
    low, middle, high = statistics.quantiles(times, method="inclusive")
    return (high - low) / middle


def _order(names: list[str], index: int) -> list[str]:
    """Rotated, and reversed after each full rotation, so that neither place nor predecessor is fixed."""
    cycle, shift = divmod(index, max(1, len(names)))
    rotated = names[shift:] + names[:shift]
    return rotated[::-1] if cycle % 2 else rotated
