"""Checking and timing one operator at one shape, dtype and direction."""

import statistics
from collections.abc import Callable, Sequence

import torch

from ...ops.catalogue import Entry, Maker, Workload
from ..clocks import Clock, steady_seconds, wall_seconds
from ..devices import DTYPES
from ..memory import peak_bytes
from ..turns import LIGER, OURS, Contest, spread
from .accuracy import bit_equal, check_accuracy, upstream_for
from .contender import Contender
from .floor import call_floor, copy_floor, product_floor
from .implementations import implementation, implements
from .results import BOTH, Result, Row

FLOOR = "floor"
WARM_UP_CALLS = 3
TURN_SECONDS = 0.005  # Long enough for the clock, short enough that noise reaches every contender.
LONG_CALL_SECONDS = 0.02
FEWEST_ROUNDS, MOST_ROUNDS = 5, 200


def measure_row(
    row: Row,
    entry: Entry,
    workload: Workload,
    *,
    rivals: Sequence[str],
    device: torch.device,
    host_bound: bool,
    seconds: float,
) -> None:
    """Fill in `row`. Raises if polykernel fails or disagrees with the reference."""
    make = Maker(device, DTYPES[row.dtype])
    sample = workload.build(make)
    expected, _ = Contender(entry.reference, sample).results()
    upstream = upstream_for(expected, make) if row.direction == BOTH else []
    needs = entry.variables(sample, workload.constants)
    check_accuracy(entry, sample, upstream, needs)

    clock = wall_seconds if host_bound else steady_seconds
    if host_bound:
        floor, floor_factor = call_floor(sample.args[0])
    elif workload.products:
        floor, floor_factor = product_floor(workload.products(sample, row.direction == BOTH))
    else:
        floor, floor_factor = copy_floor(row.bytes, device)
    contest, turns = Contest(OURS, FLOOR), {FLOOR: _turn(floor, clock, device)}
    peaks, same_bits = {}, {}
    for name in (name for name in (OURS, *rivals) if implements(name, entry)):
        with contest.attempt(name):
            function, overwrites = implementation(name, entry), name == LIGER
            contender = Contender(function, sample, upstream, needs, overwrites=overwrites)
            same_bits[name] = bit_equal(contender.results()[0], expected)
            turns[name] = _turn(contender, clock, device)
            peaks[name] = peak_bytes(contender.call, device)
    times = contest.alternate(turns, fewest=FEWEST_ROUNDS, most=MOST_ROUNDS, seconds=seconds)

    row.floor_seconds = floor_factor * statistics.median(times.pop(FLOOR))
    row.failures = contest.failures
    row.results = {
        name: Result(statistics.median(taken), spread(taken), peaks[name], same_bits[name])
        for name, taken in times.items()
    }
    medians = {name: result.seconds for name, result in row.results.items()}
    ours = medians.pop(OURS)
    row.over_floor = ours / row.floor_seconds
    if medians:
        row.best_rival = min(medians, key=medians.__getitem__)
        row.over_best_rival = ours / medians[row.best_rival]


def _turn(contender: Contender, clock: Clock, device: torch.device) -> Callable[[], float]:
    """Warm a contender up, and find how many calls make one turn."""
    first = clock(contender.call, 1, device)
    estimate = first if first > LONG_CALL_SECONDS else clock(contender.call, WARM_UP_CALLS, device)
    count = max(1, round(TURN_SECONDS / estimate))

    def turn() -> float:
        contender.refresh()
        return clock(contender.call, count, device)

    # A contender that feeds on its own results can overflow, and infinities may run at another speed.
    if count > 1:
        turn()
    while count > 1 and not contender.stayed_finite():
        count //= 2
        turn()
    return turn
