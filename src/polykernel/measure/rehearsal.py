"""What each operator would launch on a chip that is not present. Calls run on meta tensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..hardware import Chip, target
from ..hardware.vendors import standing_in
from ..ops._routine import forget_plans
from ..ops.catalogue import CATALOGUE, Maker, Place, Sample
from ..ops.projection import SPLIT, project_gated
from .devices import DTYPES
from .errors import MeasureError, require

if TYPE_CHECKING:
    from ..runtime.triton_launch import Launch

META = torch.device("meta")


@dataclass(frozen=True)
class Rehearsed:
    operator: str
    shape: str
    dtype: str
    launch: "Launch"


class _Shapes(Maker):
    """Tensors of any size at no cost."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.device, self.dtype = META, dtype

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=META)

    def integers(self, below: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return self(*shape, dtype=dtype)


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
    with standing_in(device_type, chip):
        forget_plans()
        try:
            yield
        finally:
            forget_plans()


def rehearse(chip: Chip, operators: Sequence[str], dtypes: Sequence[str]) -> list[Rehearsed]:
    """Forward and backward at each model's sizes. A kernel that an operator has launched is listed once."""
    require("triton", "triton", "planning")
    from ..runtime.triton_launch import rehearsed

    found: dict[object, Rehearsed] = {}
    with planned_for(chip, META.type):
        for name, dtype in ((name, dtype) for name in chosen_operators(operators) for dtype in dtypes):
            for shape, call in _calls(name, _Shapes(DTYPES[dtype])):
                rehearsed.clear()
                try:
                    call()
                except ValueError as error:
                    raise MeasureError(f"{name} at {shape} cannot be planned: {error}") from None
                for launch in rehearsed:
                    found.setdefault((name, launch.variant), Rehearsed(name, shape, dtype, launch))
    return list(found.values())


def _calls(name: str, make: Maker) -> Iterator[tuple[str, Callable[[], None]]]:
    entry = CATALOGUE[name]
    for workload in (*entry.workloads["models"], *entry.workloads["gpu"]):
        sample = workload.build(make)
        needs = entry.variables(sample, workload.constants)
        yield workload.shape, partial(_differentiate, entry.function, sample, needs)
        if name == "swiglu":  # Only a kernelized model reaches this one.
            weight = make(8, sample.args[0].shape[-1])
            projected = Sample("", (*sample.args, weight))
            yield f"{workload.shape}, projected", partial(_differentiate, _project, projected, range(3))


def _project(gate: Tensor, up: Tensor, weight: Tensor) -> Tensor | None:
    return project_gated(SPLIT["silu"], (gate, up), weight, None)


def _differentiate(function: Callable[..., Any], sample: Sample, needs: Sequence[Place]) -> None:
    inputs = [sample.arguments[place].requires_grad_() for place in needs]
    result = function(*sample.args, **sample.kwargs)
    outputs = [
        output for output in ([result] if isinstance(result, Tensor) else result) if output.requires_grad
    ]
    if inputs:
        torch.autograd.grad(outputs, inputs, [torch.empty_like(output) for output in outputs])
