"""What is installed, which backend each operator gets on each device, and how to get what is missing."""

import platform
import shutil
from dataclasses import dataclass

import torch

from ..hardware import capability
from ..ops.catalogue import CATALOGUE, Entry, Maker
from ..runtime import Choice, choose_backend, cpu
from ..runtime.backends import own_operators
from .bench.accuracy import check_accuracy, upstream_for
from .bench.contender import Contender
from .devices import DTYPES, default_dtype, present_devices
from .errors import MeasureError, reason_of
from .system import device_name, instruction_set, versions
from .turns import Progress, silent

FORMAT = 1
EXTRAS = {
    "transformers": "`polykernel compare` needs it: pip install transformers",
    "matplotlib": "`polykernel bench --plot` needs it: pip install matplotlib",
}


@dataclass(frozen=True)
class Operator:
    backend: str
    reason: str
    """Why the backend stands in for another."""
    error: str | None
    """How a small call, forward and backward, failed or disagreed with the reference."""


@dataclass(frozen=True)
class Device:
    device: str
    name: str
    capability: int | None
    operators: dict[str, Operator]


@dataclass(frozen=True)
class Missing:
    what: str
    remedy: str


@dataclass(frozen=True)
class Diagnosis:
    format: int
    healthy: bool
    """Whether every call gave the right results. Something missing only makes them slower."""
    platform: str
    versions: dict[str, str | None]
    threads: int
    instruction_set: str | None
    instruction_sets: tuple[str, ...]
    devices: list[Device]
    missing: list[Missing]


def diagnose(progress: Progress = silent) -> Diagnosis:
    found, missing = versions(), []
    try:
        chosen = instruction_set()
    except MeasureError:  # The calls on the CPU then fail, with this same message.
        chosen = None
    devices = [_examine(device, progress) for device in present_devices()]
    for device in devices:
        reasons = dict.fromkeys(operator.reason for operator in device.operators.values() if operator.reason)
        missing += [Missing(f"kernels on {device.device}", reason) for reason in reasons]
    if len(devices) == 1 and shutil.which("nvidia-smi"):
        missing.append(Missing("the NVIDIA GPU", _unseen_gpu_remedy()))
    missing += [Missing(package, remedy) for package, remedy in EXTRAS.items() if not found[package]]
    return Diagnosis(
        format=FORMAT,
        healthy=not any(operator.error for device in devices for operator in device.operators.values()),
        platform=platform.platform(),
        versions=found,
        threads=torch.get_num_threads(),
        instruction_set=chosen,
        instruction_sets=cpu.instruction_sets(),
        devices=devices,
        missing=missing,
    )


def _examine(device: torch.device, progress: Progress) -> Device:
    progress(f"calling each operator on {device}")
    operators = {name: _try(entry, device) for name, entry in CATALOGUE.items()}
    return Device(str(device), device_name(device), capability(device), operators)


def _try(entry: Entry, device: torch.device) -> Operator:
    dtype = DTYPES[default_dtype(device)]
    own = entry.name in own_operators(device)
    choice = Choice("vendor") if own else choose_backend(device, [dtype], entry.name)
    try:
        make, workload = Maker(device, dtype), entry.workloads["token"][0]
        sample = workload.build(make)
        needs = entry.variables(sample, workload.constants)
        upstream = upstream_for(Contender(entry.reference, sample).results()[0], make) if needs else []
        check_accuracy(entry, sample, upstream, needs)
    except Exception as error:
        return Operator(choice.backend, choice.reason, reason_of(error))
    return Operator(choice.backend, choice.reason, None)


def _unseen_gpu_remedy() -> str:
    if torch.version.cuda is None:
        return "its driver is installed, but this torch has no CUDA; install a CUDA build from pytorch.org"
    return f"torch sees none; check CUDA_VISIBLE_DEVICES, and that the driver runs CUDA {torch.version.cuda}"
