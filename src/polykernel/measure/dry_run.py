"""What each operator would launch on a chip that is not present. Calls run on meta tensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

import torch

from ..hardware import Chip, target
from ..hardware.vendors import override_chip
from ..ops._plans import forget_plans
from ..ops.catalogue import CATALOGUE, Maker
from .accuracy import run
from .devices import DTYPES
from .errors import MeasureError, require
from .fused_calls import at_their_own_sizes, on_a_sample

if TYPE_CHECKING:
    from ..runtime.triton_launch import Launch

META = torch.device("meta")


@dataclass(frozen=True)
class RecordedLaunch:
    labels: tuple[str, str, str, str]
    """The operator, shape, dtype and kernel."""
    launch: "Launch"


def find_target(name: str, on_chip_bytes: int | None = None) -> Chip:
    try:
        return target(name, on_chip_bytes=on_chip_bytes)
    except ValueError as error:
        raise MeasureError(str(error)) from None


def chosen_operators(names: Sequence[str]) -> list[str]:
    if unknown := [name for name in names if name not in CATALOGUE]:
        raise MeasureError(f"there is no operator {unknown[0]!r}; use any of: {', '.join(CATALOGUE)}")
    return list(dict.fromkeys(names or CATALOGUE))


@contextmanager
def planned_for(chip: Chip, device_type: str) -> Iterator[None]:
    """Plan the calls on one type of device for `chip`."""
    with override_chip(device_type, chip):
        forget_plans()
        try:
            yield
        finally:
            forget_plans()


def dry_run(chip: Chip, operators: Sequence[str], dtypes: Sequence[str]) -> list[RecordedLaunch]:
    """Forward and backward at each model's sizes. A kernel that an operator has launched is listed once."""
    require("triton", "triton", "planning")
    from ..runtime.triton_launch import recorded_launches

    found: dict[object, RecordedLaunch] = {}
    with planned_for(chip, META.type):
        for name, dtype in product(chosen_operators(operators), dtypes):
            for shape, call in _calls(name, DTYPES[dtype]):
                recorded_launches.clear()
                try:
                    call()
                except ValueError as error:
                    raise MeasureError(f"{name} at {shape} cannot be planned: {error}") from None
                for launch in recorded_launches:
                    labels = name, shape, dtype, launch.kernel.__name__
                    found.setdefault((name, launch.variant), RecordedLaunch(labels, launch))
    return list(found.values())


def _calls(name: str, dtype: torch.dtype) -> Iterator[tuple[str, Callable[[], object]]]:
    entry, make = CATALOGUE[name], Maker(torch.device("cpu"), dtype)
    make.device = META  # It has no generator of its own.
    for workload in (*entry.workloads["models"], *entry.workloads["gpu"]):
        sample = workload.build(make)
        needs = entry.variables(sample, workload.constants)
        yield workload.shape, partial(run, entry.function, sample.args, sample.kwargs, needs, make=make)
        for label, call in on_a_sample(name, sample.args, make):
            yield f"{workload.shape}, {label}", call
    yield from at_their_own_sizes(name, make)
