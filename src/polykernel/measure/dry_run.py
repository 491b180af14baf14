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
from ..ops.norm.operators import cast_add_rms_norm
from ..ops.norm.residual import rms_norm_and_input
from ..ops.normed_rope.operators import Operands, Options, cast_rms_norm_rope
from ..ops.projection import project_gated
from ..ops.projection.core import Group, Linear
from ..ops.projection.grouped import project_group
from ..ops.projection.grouped_mlp import Mlp, can_fuse, run_mlp
from ..ops.rope.operators import cast_rope
from ..ops.rope.samples import attention
from ..runtime.plan import backend_module
from .accuracy import run
from .devices import DTYPES
from .errors import MeasureError, require

if TYPE_CHECKING:
    from ..runtime.triton_launch import Launch

META = torch.device("meta")
FP32, NORM = torch.float32, (1e-6, 0.0, "llama")
Call = tuple[Callable[..., object], tuple[Tensor, ...]]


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
            forked = partial(rms_norm_and_input, options=NORM)
            yield f"{workload.shape}, with a residual", partial(run, forked, sample.args[:2], make=make)
        if name == "swiglu":
            weight = make(8, sample.args[0].shape[-1])
            yield f"{workload.shape}, projected", partial(run, _project, (*sample.args, weight), make=make)
    for rank, dropout in ((16, 0.0), (16, 0.1), (64, 0.0)) if name == "swiglu" else ():
        yield f"LoRA of rank {rank}, dropout {dropout}", partial(_adapted, make, rank, dropout)
    if name in _UNDER_AUTOCAST and dtype is not torch.float32:
        for width, head in ((2048, 64), (5120, 128)):
            function, args = _UNDER_AUTOCAST[name](make, width, head)
            yield f"width {width}, fp32 weights", partial(run, function, args, make=make)
    if name == "mx_quantize":  # The casts of `fp8=True` share its encoder.
        yield "FP8 layers of Llama 3 8B", partial(_in_fp8, make)


def _cast_norm(make: Maker, width: int, _: int) -> Call:
    args = make(8192, width, dtype=FP32), make(width, dtype=FP32)
    return partial(rms_norm_and_input, options=NORM, dtype=make.dtype), args


def _cast_add(make: Maker, width: int, head: int) -> Call:
    args = make(8192, width), *_cast_norm(make, width, head)[1]
    return lambda *tensors: cast_add_rms_norm(*tensors, *NORM, make.dtype), args  # type: ignore[call-arg]


def _cast_rope(make: Maker, _: int, head: int) -> Call:
    q, k, cos, sin = attention(make, 4, 2048, (32, 8), head, (1, 2048, head), dtype=FP32)
    return lambda q, k: cast_rope(q, k, cos, sin, 1, False, make.dtype), (q, k)


def _cast_normed_rope(make: Maker, _: int, head: int) -> Call:
    q, k, cos, sin = attention(make, 4, 2048, (16, 8), head, (1, 2048, head), dtype=FP32)

    def call(q: Tensor, k: Tensor, first: Tensor, second: Tensor) -> object:
        return cast_rms_norm_rope(
            Operands(q, k, first, second, cos, sin), Options(*NORM, 1, False), make.dtype
        )

    return call, (q, k, make(head, dtype=FP32), make(head, dtype=FP32))


_UNDER_AUTOCAST = {
    "rms_norm": _cast_norm,
    "add_rms_norm": _cast_add,
    "rope": _cast_rope,
    "rms_norm_rope": _cast_normed_rope,
}


def _in_fp8(make: Maker) -> None:
    kernels, grads = backend_module(fp8.__name__, "triton"), [make(4096, width) for width in (4096, 1024)]
    for x in (make(4096, 14336), make(14336, 4096, dtype=torch.float32)):
        kernels.by_rows(x, False), kernels.by_columns([x])
    kernels.side_by_side(grads, True), kernels.side_by_side(grads, False)


def _project(gate: Tensor, up: Tensor, weight: Tensor) -> Tensor | None:
    return project_gated(SPLIT["silu"], (gate, up), weight, None)


def _adapted(make: Maker, rank: int, dropout: float) -> None:
    """Llama 3 8B's Q, K and V, and its MLP."""

    def group(width: int, *heights: int) -> Group:
        factors = (
            [make(*shape, dtype=torch.float32) for shape in ((rank, width), (n, rank))] for n in heights
        )
        adapters = (Adapter(down.requires_grad_(), up, None, 2.0, dropout) for down, up in factors)
        return Group(
            [Linear(make(len(each.up), width), None, (each,)) for each in adapters], make.dtype, META
        )

    first, last, x = group(4096, 14336, 14336), group(14336, 4096), make(4096, 4096).requires_grad_()
    outputs = (
        *project_group(group(4096, 4096, 1024, 1024), x),
        run_mlp(Mlp(first, SPLIT["silu"], last, 0, can_fuse(first, last)), x),
    )
    torch.autograd.backward(outputs, [*map(torch.empty_like, outputs)])
