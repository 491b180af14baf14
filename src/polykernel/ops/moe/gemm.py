"""The experts' grouped GEMM as a differentiable operator, with the moves into and out of the sorted order.

A gate's gradient is `<grad, result>`, which equals `<grad @ weight, input>`. So no result is saved, and
neither are the gathered inputs: backward gathers them again. A sorted input comes with gates.

That order applies the gates last, for which fp16 lacks the range. There, backward makes the results again.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._gradients import pull_back, spread
from .._op import Derivative, Gradients, Needs, operator
from .._plans import kernels_for
from . import reference
from .layout import SORTED, Order, Weights


class Operands(NamedTuple):
    """`source` is the slots for each row of `x`, and `destination` those for each row of the result."""

    x: Tensor
    weight: Tensor
    scales: Tensor | None
    bias: Tensor | None
    gates: Tensor | None
    offsets: Tensor
    gather: Tensor
    scatter: Tensor
    source: int
    destination: int

    @property
    def weights(self) -> Weights:
        return Weights(self.weight, self.scales, self.bias)

    @property
    def order(self) -> Order:
        return Order(self.offsets, self.gather, self.scatter)


class Wanted(NamedTuple):
    needs_x: bool
    needs_weight: bool
    needs_bias: bool
    needs_gates: bool


def _reference(of: Operands) -> Tensor:
    return reference.grouped_gemm(of.x, of.weights, of.gates, of.order, of.source, of.destination)


@operator("expert_product", reference=_reference)
def grouped_gemm(of: Operands) -> Tensor:
    backend, order = kernels_for(__package__, of.x.device), of.order
    rows: Tensor = backend.multiply(of.x, of.source, of.weights, order)
    return rows if of.destination == SORTED else backend.combine(rows, of.gates, order, of.destination)


@grouped_gemm.fake
def _(of: Operands) -> Tensor:
    return of.x.new_empty(of.gather.shape[0] // max(of.destination, 1), of.weight.shape[1])


@grouped_gemm.flops
def _flops(of: Operands) -> int:
    """Two for each weight that a slot meets."""
    return 2 * of.gather.shape[0] * of.weight.shape[1] * of.x.shape[1]


@grouped_gemm.derivative
def _(needs: Needs, result: Tensor, of: Operands) -> Derivative:
    needs_x, needs_weight, _, needs_bias, needs_gates, *_ = needs
    wanted, (*tensors, source, destination) = Wanted(needs_x, needs_weight, needs_bias, needs_gates), of

    def backward(grad: Tensor, *saved: Tensor) -> Gradients:
        found = _gradients(Operands._make((*saved, source, destination)), grad, wanted)
        d_x, d_weight, d_bias, d_gates = spread(found, wanted)
        return d_x, d_weight, None, d_bias, d_gates

    return Derivative(backward, tensors)


def _gradients_reference(of: Operands, grad: Tensor, wanted: Wanted) -> list[Tensor]:
    def result(x: Tensor, weight: Tensor, bias: Tensor | None, gates: Tensor | None) -> Tensor:
        return _reference(of._replace(x=x, weight=weight, bias=bias, gates=gates))

    return pull_back(result, (of.x, of.weight, of.bias, of.gates), wanted, grad)


@operator("expert_product_backward", reference=_gradients_reference)
def _gradients(of: Operands, grad: Tensor, wanted: Wanted) -> list[Tensor]:
    """In an order that frees each large temporary before the next is made."""
    x, (weight, scales, bias), gates, order, source = of.x, of.weights, of.gates, of.order, of.source
    needs_x, needs_weight, needs_bias, needs_gates = wanted
    backend, grad = kernels_for(__package__, x.device), reference.spread(grad, order, of.destination)
    d_x = d_weight = d_bias = d_gates = extra = None
    rows: list[Tensor] = []
    if gates is not None and grad.dtype == torch.float16:
        results = backend.multiply(x, source, of.weights, order) if needs_gates else None
        d_gates, grad = backend.weigh(grad, results, None, gates, order, True, False)
        gates, needs_gates, results = None, False, None
    if needs_bias and bias is not None:
        column = grad.new_ones(len(grad)) if gates is None else gates.flatten()[order.gather].to(grad.dtype)
        d_bias = backend.outer_sums(grad, column[:, None], order, bias.dtype).squeeze(2)
    if needs_x or needs_gates:
        d_x = backend.multiply(grad, SORTED, Weights(weight, scales, None), order, transposed=True)
    if gates is not None:
        if needs_gates and bias is not None:
            extra = backend.multiply(grad, SORTED, Weights(bias[:, None].to(x.dtype), None, None), order)
        weighs = needs_weight, source == SORTED
        d_gates, *rows = backend.weigh(reference.spread(x, order, source), d_x, extra, gates, order, *weighs)
    if needs_x and source != SORTED:
        d_x = backend.combine(d_x, gates, order, source)
    if needs_weight:
        inputs = rows[0] if rows else reference.spread(x, order, source)
        sums = partial(backend.outer_sums, order=order, dtype=weight.dtype)
        d_weight = sums(inputs, grad).mT if _is_transposed(weight) else sums(grad, inputs)
    gradients = zip((d_x, d_weight, d_bias, d_gates), wanted, strict=True)
    return [gradient for gradient, need in gradients if need and gradient is not None]


@_gradients.fake
def _(of: Operands, grad: Tensor, wanted: Wanted) -> list[Tensor]:
    def like(x: Tensor, flips: bool) -> Tensor:
        return x.new_empty(x.mT.shape).mT if flips else x.new_empty(x.shape)

    transposed = False, _is_transposed(of.weight), False, False
    variables = zip((of.x, of.weight, of.bias, of.gates), transposed, wanted, strict=True)
    return [like(x, flips) for x, flips, need in variables if need and x is not None]


_gradients.flops(lambda of, grad, wanted: _flops(of) * (wanted.needs_x + wanted.needs_weight))


def _is_transposed(weight: Tensor) -> bool:
    """Its gradient then is too, so that the parameter behind it takes that with no copy."""
    return weight.stride(1) == 1 and weight.stride(2) != 1
