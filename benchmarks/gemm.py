"""What the GEMM core gains in whole steps, on an H100 or H200.

    python benchmarks/gemm.py

One kernelized model runs with each use of the core switched on or off. The card is at its power limit, so a
kernel timed alone overstates its gain, and the settings take turns in runs of steps. Cells are mean ms.
"""

import argparse
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import jobs
import torch
from steps import DEVICE, batch_of, build, make_step

from polykernel.measure.timing import OURS, wall_seconds
from polykernel.ops import gemm
from polykernel.runtime.collector import gc_disabled

SWITCHED_OFF = {"neither": ("gated", "summed"), "gate": ("summed",), "sums": ("gated",), "both": ()}


def race(title: str, call: Callable[[], object], settings: list[str], steps: int, rounds: int) -> None:
    times: dict[str, list[float]] = {name: [] for name in settings}
    for turn in range(rounds + 1):  # The first warms up.
        for name in settings[:: 1 if turn % 2 else -1]:
            with ExitStack() as stack, gc_disabled():
                for function in SWITCHED_OFF[name]:
                    stack.enter_context(patch.object(gemm, function, lambda *_, **__: None))
                times[name] += (wall_seconds(call, 1, DEVICE) for _ in range(steps))
    print(
        title,
        *(f"{name} {1e3 * statistics.mean(each[steps:]):.2f}" for name, each in times.items()),
        sep=", ",
    )


def run(name: str, settings: list[str], steps: int, rounds: int) -> None:
    job = jobs.JOBS[name]
    model = jobs.prepare(build(job.model), job, OURS).model
    batch = batch_of(model, job)
    race(name, partial(make_step(model, job, our_optimizer=True), batch), settings, steps, rounds)
    if name == "full":
        with torch.no_grad():
            layers = partial(model.model, input_ids=batch.tokens, use_cache=False)
            race("inference", layers, ["neither", "gate"], 25, 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.parse_args()
    if DEVICE.type != "cuda" or gemm.gemm_tile(DEVICE) is None:
        parser.error("this needs an H100 or H200")
    run("full", [*SWITCHED_OFF], 9, 10)
    run("full-8b", ["neither", "sums"], 4, 8)


if __name__ == "__main__":
    main()
