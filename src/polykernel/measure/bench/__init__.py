"""Timing each operator against other implementations, and against its floor: a lower bound on the time."""

from .results import BOTH, FORWARD, Benchmark, Row
from .run import RIVALS, SIZES, bench
