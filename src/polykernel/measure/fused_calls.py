"""The launches that only a kernelized model makes. `plan` and `check` list each under a related operator."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from ..ops import fp8, gemm
from ..ops.activation.gating import SPLIT
from ..ops.catalogue import Maker
from ..ops.lora import Adapter
from ..ops.norm.operators import cast_add_rms_norm
from ..ops.norm.residual import rms_norm_and_input
from ..ops.normed_rope.operators import Operands, Options, cast_rms_norm_rope
from ..ops.projection import project_gated
from ..ops.projection.core import Group, Linear
from ..ops.projection.fp8 import Fp8Group
from ..ops.projection.grouped import project_group
from ..ops.projection.grouped_mlp import Mlp, can_fuse, run_mlp
from ..ops.rope.operators import cast_rope
from ..ops.rope.samples import attention
from .accuracy import run

FP32, NORM = torch.float32, (1e-6, 0.0, "llama")
Call = tuple[Callable[..., object], tuple[Tensor, ...]]
Labelled = Iterator[tuple[str, Callable[[], object]]]


def on_a_sample(name: str, args: Sequence[Tensor], make: Maker) -> Labelled:
    if name == "rms_norm":
        yield "with a residual", partial(run, partial(rms_norm_and_input, options=NORM), args[:2], make=make)
    if name == "swiglu":
        yield "projected", partial(run, _project, (*args, make(8, args[0].shape[-1])), make=make)


def at_their_own_sizes(name: str, make: Maker) -> Labelled:
    for rank, dropout in ((16, 0.0), (16, 0.1), (64, 0.0)) if name == "swiglu" else ():
        yield f"LoRA of rank {rank}, dropout {dropout}", partial(_adapted, make, rank, dropout)
    if name == "swiglu":
        yield "the GEMMs of Llama 3 8B", partial(_gemms, make)
    if name in _UNDER_AUTOCAST and make.dtype is not FP32:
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
    """Trained, and frozen under adapters. Under autocast the weights need not be in bf16."""

    def group(rank: int, width: int, *heights: int) -> Group:
        layers = [
            Linear(make(n, width).requires_grad_(not rank), None, _adapters(make, rank, 0.0, width, n))
            for n in heights
        ]
        return Fp8Group(layers, make.device, [True] * len(heights))

    for rank in (0, 16):
        _layer(partial(group, rank), make(4096, 4096, dtype=torch.bfloat16))
    fp8.for_backward([make(14336, 4096, dtype=FP32)], (), False)
    for gating, width in (*product(SPLIT.values(), (8192, 14336)), (SPLIT["silu"], 28672)):
        factor = make(4096, width, dtype=torch.bfloat16)
        fp8.for_gated(gating, [factor, factor], make(4096, width, dtype=torch.float32))


def _gemms(make: Maker) -> None:
    if make.dtype is not torch.bfloat16 or gemm.gemm_tile(make.device) is None:
        return
    from ..ops.gemm import triton

    x, weight = make(4096, 4096), make(14336, 4096)
    for function, keeps in product(SPLIT, (True, False)):
        triton.gated(function, x, weight, weight, False, keeps)
    for heights in ((14336, 14336), (4096, 1024, 1024)):
        triton.summed([make(4096, n) for n in heights], [make(n, 4096) for n in heights])


def _project(gate: Tensor, up: Tensor, weight: Tensor) -> Tensor | None:
    return project_gated(SPLIT["silu"], (gate, up), weight, None)


def _adapted(make: Maker, rank: int, dropout: float) -> None:
    def group(width: int, *heights: int) -> Group:
        layers = [Linear(make(n, width), None, _adapters(make, rank, dropout, width, n)) for n in heights]
        return Group(layers, make.dtype, make.device)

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
