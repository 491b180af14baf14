"""Contenders take turns, so that whatever else the machine is doing slows them all alike."""

import gc
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter

from .errors import reason_of

OURS, EAGER, COMPILE, LIGER, CHUNKED = "polykernel", "eager", "compile", "liger", "chunked"

Progress = Callable[[str], None]
PROGRESS_SECONDS = 5


def silent(message: str) -> None:
    """The progress of a caller who wants none."""


def now_and_then(progress: Progress, template: str) -> Callable[[int], None]:
    """Reports a count, in `template`, at first and then every few seconds."""
    due = 0.0

    def report(count: int) -> None:
        nonlocal due
        if perf_counter() >= due:
            progress(template.format(count))
            due = perf_counter() + PROGRESS_SECONDS

    return report


class Contest:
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

    def alternate(
        self,
        turns: Mapping[str, Callable[[], float]],
        *,
        fewest: int,
        most: int,
        seconds: float,
        on_round: Callable[[int], None] | None = None,
    ) -> dict[str, list[float]]:
        """The times that each turn returned, round by round, until `seconds` have passed."""
        times: dict[str, list[float]] = {name: [] for name in turns}
        deadline = perf_counter() + seconds
        with no_collection():
            for index in range(most):
                if index >= fewest and perf_counter() > deadline:
                    break
                gc.collect(generation=0)
                if on_round:
                    on_round(index + 1)
                for name in _order([name for name in turns if name not in self.failures], index):
                    with self.attempt(name):
                        times[name].append(turns[name]())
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


@contextmanager
def no_collection() -> Iterator[None]:
    """A collection's time, and the memory that it frees, would go to whoever happened to be running."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
