"""From a device to the verdict on each operator."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...hardware import Chip, describe, vendor_of
from ...ops.catalogue import CATALOGUE, Entry, Maker, Sample
from ...runtime import backends, choose_backend, use_backend
from ..devices import DTYPES, select_device
from ..errors import MeasureError, reason_of, require
from ..limits import share_of_limit, without_kernels
from ..rehearsal import chosen_operators, find_target, planned_for
from ..system import System, describe_system
from ..turns import Progress, now_and_then, silent
from .accuracy import run
from .interpreter import repair_interpreter

FORMAT = 1
INTERPRETED_GRID = 2  # The samples are small. With so few programs, they still make each one loop.


@dataclass(frozen=True)
class Verdict:
    operator: str
    dtype: str
    backend: str
    reason: str
    """Why the backend stands in for another."""
    samples: int
    worst: float
    """The largest error of an output or gradient, as a share of its limit."""
    failures: dict[str, str]
    """By the sample's label."""


@dataclass(frozen=True)
class Verification:
    format: int
    passed: bool
    """Only if kernels ran, for every operator, and were right."""
    system: System
    vendor: str | None
    chip: Chip | None
    """What the Triton kernels were planned for."""
    interpreted: bool
    verdicts: list[Verdict]


def verify(
    operators: Sequence[str] = (),
    dtypes: Sequence[str] = tuple(DTYPES),
    device: str | None = None,
    target: str | None = None,
    progress: Progress = silent,
) -> Verification:
    """With a `target`, the Triton kernels run in the interpreter, under that chip's plans."""
    where, names = select_device("cpu" if target else device), chosen_operators(operators)
    if unknown := sorted(backends.own_operators(where).keys() - CATALOGUE.keys()):
        raise MeasureError(f"the vendor of {where} implements {unknown[0]!r}, but there is no such operator")
    verdicts: list[Verdict] = []
    work = [(name, dtype) for name in names for dtype in dict.fromkeys(dtypes)]
    announce = now_and_then(progress, f"verifying {{}} of {len(work)}")
    with ExitStack() as stack:
        if target is not None:
            stack.enter_context(_interpreting(find_target(target)))
        for name, dtype in work:
            announce(len(verdicts) + 1)
            verdicts.append(_verdict(CATALOGUE[name], dtype, where))
        chip, vendor = _chip(where), vendor_of(where)
    passed = not any(verdict.failures or verdict.backend == "reference" for verdict in verdicts)
    return Verification(
        FORMAT, passed, describe_system(where), vendor.name if vendor else None, chip, bool(target), verdicts
    )


@contextmanager
def _interpreting(chip: Chip) -> Iterator[None]:
    if not backends.interpreting():
        raise MeasureError("--target needs TRITON_INTERPRET=1, set before Triton is imported")
    require("triton", "triton", "--target")
    repair_interpreter()
    with planned_for(replace(chip, max_grid=INTERPRETED_GRID), "cpu"), use_backend("triton"):
        yield


def _chip(device: torch.device) -> Chip | None:
    if choose_backend(device, []).backend != "triton":
        return None
    try:
        return describe(device)
    except Exception:  # Every sample has then failed with the same message.
        return None


def _verdict(entry: Entry, dtype: str, device: torch.device) -> Verdict:
    choice, samples = (
        choose_backend(device, [DTYPES[dtype]], entry.name),
        list(entry.samples(Maker(device, DTYPES[dtype]))),
    )
    shares, failures = [0.0], {}
    for sample in samples:
        try:
            shares.append(_worst_share(entry, sample))
        except Exception as error:
            failures[sample.label] = reason_of(error)
    own = entry.name in backends.own_operators(device)
    backend, reason = ("vendor", "") if own else (choice.backend, choice.reason)
    return Verdict(entry.name, dtype, backend, reason, len(samples), max(shares), failures)


def _worst_share(entry: Entry, sample: Sample) -> float:
    reference, needs = without_kernels(entry.reference), entry.variables(sample)
    eager, upstream = run(reference, sample.args, sample.kwargs, needs)
    on_cpu = sample.map(Tensor.cpu)  # Not every device has float64.
    exact, _ = run(reference, on_cpu.args, on_cpu.kwargs, needs, torch.float64, [g.cpu() for g in upstream])
    actual, _ = run(entry.function, sample.args, sample.kwargs, needs, upstream=upstream)
    names = [f"output {index}" for index in range(len(upstream))]
    names += [f"gradient {index}" for index in range(len(eager) - len(upstream))]
    return max(share_of_limit(*result) for result in zip(names, actual, eager, exact, strict=True))
