"""The three shapes of activation: of one tensor, of two halves of a tensor, and of separate gate and up.

Backward recomputes the activation, so only the inputs are saved.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._checks import check_number, check_option, check_shape, check_tensor
from .._op import OPERATORS, Derivative, Gradients, Needs, Operator, P, operator
from .._shards import Shards, any_axis, rows
from . import layout, reference, sycl
from .layout import Formula

GELU_FUNCTIONS = {"tanh": "gelu_tanh", "none": "gelu"}
# Of the operators that take one tensor, by name.
FORMULAS = {"fatrelu_and_mul": Formula("fatrelu", packed=True)}


def _declare(name: str, shards: Shards) -> Callable[[Callable[P, Tensor]], Operator[P, Tensor]]:
    return operator(name, reference=getattr(reference, name), shards=shards, sycl=sycl.SOURCE)


def of_one_tensor(name: str, formula: Formula) -> Operator[[Tensor], Tensor]:
    FORMULAS[name] = formula

    @_declare(name, Shards(1, rows if formula.packed else any_axis))
    def forward(x: Tensor, /) -> Tensor:
        return _activate(formula, x, None)

    @forward.backward()
    def _(grad: Tensor, x: Tensor, needs_0: bool) -> list[Tensor]:
        return _gradients(formula, grad, x, None)

    forward.check(_check_packed if formula.packed else lambda x: check_tensor("x", x))
    return forward


@_declare("fatrelu_and_mul", Shards(1, rows))
def fatrelu_and_mul(x: Tensor, threshold: float) -> Tensor:
    return _activate(Formula("fatrelu", float(threshold), packed=True), x, None)


@fatrelu_and_mul.check
def _(x: Tensor, threshold: float) -> None:
    _check_packed(x)
    check_number("threshold", threshold)


@fatrelu_and_mul.backward()
def _(grad: Tensor, x: Tensor, needs_0: bool, threshold: float) -> list[Tensor]:
    return _gradients(Formula("fatrelu", float(threshold), packed=True), grad, x, None)


@_declare("swiglu", Shards(2, any_axis))
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _activate(Formula("silu"), gate, up)


@swiglu.check
def _check_gated(gate: Tensor, up: Tensor) -> None:
    check_tensor("gate", gate)
    check_tensor("up", up, like=gate)
    check_shape("up", up, gate.shape, "like gate")


@swiglu.backward()
def _(grad: Tensor, gate: Tensor, up: Tensor, needs_0: bool, needs_1: bool) -> list[Tensor]:
    return _gradients(Formula("silu"), grad, gate, up, needs_0, needs_1)


@_declare("geglu", Shards(2, any_axis))
def geglu(gate: Tensor, up: Tensor, approximate: str) -> Tensor:
    return _activate(Formula(GELU_FUNCTIONS[approximate]), gate, up)


@geglu.check
def _(gate: Tensor, up: Tensor, approximate: str) -> None:
    _check_gated(gate, up)
    check_option("approximate", approximate, GELU_FUNCTIONS)


@geglu.backward()
def _(grad: Tensor, gate: Tensor, up: Tensor, needs_0: bool, needs_1: bool, approximate: str) -> list[Tensor]:
    return _gradients(Formula(GELU_FUNCTIONS[approximate]), grad, gate, up, needs_0, needs_1)


swiglu.accepts(lambda gate, up: gate.dtype == up.dtype)
geglu.accepts(lambda gate, up, approximate: gate.dtype == up.dtype)


@operator(reference=reference.cat_activation)
def cat_activation(first: Tensor, x: Tensor, function: str) -> Tensor:
    out = x.new_empty(*x.shape[:-1], first.shape[-1] + x.shape[-1])
    layout.joined(Formula(function), first, x, out)
    return out


@cat_activation.check
def _(first: Tensor, x: Tensor, function: str) -> None:
    check_tensor("first", first, min_dims=1)
    check_tensor("x", x, like=first, min_dims=1)
    check_shape("x", x, (*first.shape[:-1], x.shape[-1]), "like first but for its last dimension")
    check_option("function", function, reference.UNARY)


@cat_activation.derivative
def _(needs: Needs, result: Tensor, first: Tensor, x: Tensor, function: str) -> Derivative:
    (needs_first, needs_x, *_), width = needs, first.shape[-1]

    def backward(grad: Tensor, *saved: Tensor) -> Gradients:
        d_first, d_activation = grad.narrow(-1, 0, width), grad.narrow(-1, width, grad.shape[-1] - width)
        d_x = OPERATORS[f"{function}_backward"](d_activation, *saved, True)[0] if needs_x else None
        # In Flux it goes to cuDNN's attention, which torch 2.11 runs with the strides of an earlier gradient.
        return (d_first.contiguous() if grad.is_cuda else d_first) if needs_first else None, d_x

    return Derivative(backward, (x,) if needs_x else ())


cat_activation.accepts(lambda first, x, function: first.dtype == x.dtype)


def _check_packed(x: Tensor) -> None:
    check_tensor("x", x, min_dims=1)
    if x.shape[-1] % 2:
        raise ValueError(f"x must have an even last dimension, for two halves; got {tuple(x.shape)}")


def _activate(formula: Formula, x: Tensor, up: Tensor | None) -> Tensor:
    if formula.packed:
        out = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
    else:
        out = torch.empty_like(x, dtype=x.dtype if up is None else torch.promote_types(x.dtype, up.dtype))
    layout.forward(formula, x, up, out)
    return out


def _gradients(
    formula: Formula, grad: Tensor, x: Tensor, up: Tensor | None, needs_x: bool = True, needs_up: bool = False
) -> list[Tensor]:
    d_x, d_up = (
        (x.new_empty(x.shape) if formula.packed else torch.empty_like(x)) if need else None
        for need in (needs_x, needs_up)
    )
    layout.backward(formula, grad, x, up, d_x, d_up)
    return [gradient for gradient in (d_x, d_up) if gradient is not None]
