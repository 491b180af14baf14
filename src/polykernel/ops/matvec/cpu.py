"""`matvec` on the C++ kernel, whose arguments kernels.h describes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...runtime.cpu.calls import call_kernel
from ...runtime.plan import Buffer, Plan
from ..activation.cpu import FUNCTIONS
from ..norm import cpu as norms
from ..norm.layout import Formula, Forward
from .reference import Arguments


class _Layer(NamedTuple):
    weight: Buffer | None = None
    bias: Buffer | None = None
    narrow: Buffer | None = None
    up: Buffer | None = None
    rank: int = 0
    scaling: float = 0.0


def run(plan: Plan, call: Arguments, results: Sequence[Buffer]) -> None:
    x = _normed(plan, call)
    layers = [_layer(plan, call, x, index) for index in range(len(call.weights))]
    pairs = [layers] if call.gate else [[each, _Layer()] for each in layers]
    for pair, result in zip(pairs, results, strict=True):
        _multiply(plan, x, pair, call.dtype, result, call.residual, call.gate or "identity")


def _normed(plan: Plan, call: Arguments) -> Buffer:
    x: Buffer = call.x
    weight, eps, offset, casting = call.norm
    if weight is None:
        return x
    formula, normed = Formula(eps, offset, rounds_first=casting == "llama"), plan.empty(x.shape, x.dtype)
    norms.forward(plan, Forward(formula, *x.extent, plan.rows(x), None, weight, None, normed, None))
    return normed


def _layer(plan: Plan, call: Arguments, x: Buffer, index: int) -> _Layer:
    layer = _Layer(call.weights[index], call.biases[index] if call.biases else None)
    if not call.downs or (down := call.downs[index]) is None:
        return layer
    narrow = plan.empty((x.shape[0], rank := down.shape[0]), down.dtype)
    _multiply(plan, x, [_Layer(down), _Layer()], down.dtype, narrow, None, "identity")
    return layer._replace(narrow=narrow, up=call.ups[index], rank=rank, scaling=float(call.scalings[index]))


def _multiply(
    plan: Plan,
    x: Buffer,
    pair: Sequence[_Layer],
    dtype: torch.dtype,
    result: Buffer,
    residual: Buffer | None,
    function: str,
) -> None:
    first, second = pair
    typed = x, first.weight, first.bias, first.up or second.up, result
    dtypes = dtype, *(each.dtype if each else dtype for each in typed)
    scalars: Any = *x.shape, result.shape[1], *first[4:], *second[4:], *dtypes, FUNCTIONS.index(function)
    call_kernel(plan, "matvec", [x, residual, result, *first[:4], *second[:4]], scalars)
