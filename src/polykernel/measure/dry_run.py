"""What each operator would launch on a chip that is not present. Calls run on meta tensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..hardware import Chip, target
from ..hardware.vendors import override_chip
from ..ops import fp8
from ..ops._plans import forget_plans
from ..ops.activation.gating import SPLIT
from ..ops.catalogue import CATALOGUE, Maker
from ..ops.lora import Adapter
from ..ops.norm.residual import rms_norm_and_input
from ..ops.projection import project_gated
from ..ops.projection.core import Group, Linear
from ..ops.projection.fp8 import Fp8Group
from ..ops.projection.grouped import project_group
from ..ops.projection.grouped_mlp import Mlp, can_fuse, run_mlp
from .accuracy import run
from .devices import DTYPES
from .errors import MeasureError, require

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
        if name == "rms_norm":  # Only a kernelized model reaches these two.
            forked = partial(rms_norm_and_input, options=(1e-6, 0.0, "llama"))
            yield f"{workload.shape}, with a residual", partial(run, forked, sample.args[:2], make=make)
        if name == "swiglu":
            weight = make(8, sample.args[0].shape[-1])
            yield f"{workload.shape}, projected", partial(run, _project, (*sample.args, weight), make=make)
    for rank, dropout in ((16, 0.0), (16, 0.1), (64, 0.0)) if name == "swiglu" else ():
        yield f"LoRA of rank {rank}, dropout {dropout}", partial(_adapted, make, rank, dropout)
    if name == "mx_quantize":  # The casts of `fp8=True` share its encoder.
        yield "FP8 layers of Llama 3 8B", partial(_in_fp8, make)


def _in_fp8(make: Maker) -> None:
    """Trained, and frozen under adapters. Under autocast the weights need not be in bf16."""

    def group(rank: int, width: int, *heights: int) -> Group:
        layers = [
            Linear(make(n, width).requires_grad_(not rank), None, _adapters(make, rank, 0.0, width, n))
            for n in heights
        ]
        return Fp8Group(layers, META, [True] * len(heights))

    for rank in (0, 16):
        _layer(partial(group, rank), make(4096, 4096, dtype=torch.bfloat16))
    fp8.for_backward([make(14336, 4096, dtype=torch.float32)], (), False)
    for gating, width in (*product(SPLIT.values(), (8192, 14336)), (SPLIT["silu"], 28672)):
        factor = make(4096, width, dtype=torch.bfloat16)
        fp8.for_gated(gating, [factor, factor], make(4096, width, dtype=torch.float32))


def _project(gate: Tensor, up: Tensor, weight: Tensor) -> Tensor | None:
    return project_gated(SPLIT["silu"], (gate, up), weight, None)


def _adapted(make: Maker, rank: int, dropout: float) -> None:
    def group(width: int, *heights: int) -> Group:
        layers = [Linear(make(n, width), None, _adapters(make, rank, dropout, width, n)) for n in heights]
        return Group(layers, make.dtype, META)

    _layer(group, make(4096, 4096))


def _adapters(make: Maker, rank: int, dropout: float, width: int, height: int) -> tuple[Adapter, ...]:
    down, up = (make(*shape, dtype=torch.float32) for shape in ((rank, width), (height, rank)))
    return (Adapter(down.requires_grad_(), up, None, 2.0, dropout),) if rank else ()


def _layer(group: Callable[..., Group], x: Tensor) -> None:
    """Llama 3 8B's Q, K and V, and its MLP."""
    first, last, x = group(4096, 14336, 14336), group(14336, 4096), x.requires_grad_()
    outputs = (
        *project_group(group(4096, 4096, 1024, 1024), x),
        run_mlp(Mlp(first, SPLIT["silu"], last, 0, can_fuse(first, last)), x),
    )
    torch.autograd.backward(outputs, [*map(torch.empty_like, outputs)])
