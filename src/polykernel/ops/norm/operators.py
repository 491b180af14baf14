"""rms_norm, add_rms_norm and layer_norm: three signatures over one forward and one backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.plan import Buffer, Plan
from .._checks import check_number, check_option, check_shape, check_tensor
from .._gradients import pull_back, spread
from .._op import Derivative, Gradients, Needs, operator
from .._plans import planned
from .._shards import Shards, rows
from . import reference
from .layout import Backward, Formula, Forward

CASTINGS = ("llama", "gemma")
Inputs = tuple[Tensor, Tensor | None, Tensor | None]  # x, the weight and the bias.


@operator(reference=reference.rms_norm, shards=Shards(1, rows))
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float, casting: str) -> Tensor:
    out = x.new_empty(x.shape, dtype=rms_dtype(x.dtype, weight, casting))
    _forward(rms_formula(eps, offset, casting), x, None, weight, None, out, None)
    return out


@rms_norm.check
def check_rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float, casting: str) -> None:
    _check_layer_norm(x, weight, None, eps)
    check_number("offset", offset)
    check_option("casting", casting, CASTINGS)


def _rms_gradients_reference(
    grad: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    needs_x: bool,
    needs_weight: bool,
    needs_bias: bool,
    eps: float,
    offset: float,
    casting: str,
) -> list[Tensor]:
    def both(x: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        return reference.rms_norm(x, weight, eps, offset, casting), x

    return pull_back(both, (x, weight), (needs_x, needs_weight), grad, grad_total if needs_x else None)


@rms_norm.backward(_rms_gradients_reference)
def rms_norm_backward(
    grad: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    needs_x: bool,
    needs_weight: bool,
    needs_bias: bool,
    eps: float,
    offset: float,
    casting: str,
) -> list[Tensor]:
    needs = needs_x, needs_weight, needs_bias
    return _gradients(rms_formula(eps, offset, casting), grad, grad_total, (x, weight, bias), needs)


@operator(reference=reference.add_rms_norm, shards=Shards(2, rows), behind_one_output=["weight"])
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float, casting: str
) -> tuple[Tensor, Tensor]:
    dtype = rms_dtype(torch.promote_types(x.dtype, residual.dtype), weight, casting)
    return _add_and_norm(rms_formula(eps, offset, casting), x, residual, weight, dtype)


def _add_and_norm(
    formula: Formula, x: Tensor, residual: Tensor, weight: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    out = x.new_empty(x.shape, dtype=dtype)
    total = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    _forward(formula, x, residual, weight, None, out, total)
    return out, total


@add_rms_norm.check
def _(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float, casting: str) -> None:
    check_rms_norm(x, weight, eps, offset, casting)
    check_tensor("residual", residual, like=x)
    check_shape("residual", residual, x.shape, "like x")


@add_rms_norm.derivative
def _(
    needs: Needs,
    result: tuple[Tensor, Tensor],
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
    casting: str,
) -> Derivative:
    needs_x, needs_residual, needs_weight, *_ = needs
    wanted, total, options = (needs_x or needs_residual, needs_weight), result[1], (eps, offset, casting)

    def backward(grad: Tensor | None, d_total: Tensor | None, *saved: Tensor | None) -> Gradients:
        d_weight = None
        if grad is not None:
            found = _add_rms_norm_backward(grad, d_total, *saved, None, *wanted, False, *options)
            d_total, d_weight = spread(found, wanted)
        return d_total if needs_x else None, d_total if needs_residual else None, d_weight

    return Derivative(backward, (total, weight), () if needs_x or needs_residual else (total,))


def _cast_reference(*args: Any) -> tuple[Tensor, Tensor]:
    normed, total = reference.add_rms_norm(*args[:-1])
    return normed.to(args[-1]), total


@operator(reference=_cast_reference, behind_one_output=["weight"])
def cast_add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
    casting: str,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """With an fp32 norm rounded to `dtype`, as autocast would round it next."""
    return _add_and_norm(rms_formula(eps, offset, casting), x, residual, weight, dtype)


cast_add_rms_norm.extends(add_rms_norm)
_add_rms_norm_backward = operator("add_rms_norm_backward", reference=_rms_gradients_reference)(
    rms_norm_backward.function
)


@operator(reference=reference.layer_norm, shards=Shards(1, rows))
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    _forward(Formula(float(eps), centred=True), x, None, weight, bias, out, None)
    return out


@layer_norm.check
def _check_layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> None:
    check_tensor("x", x, min_dims=1)
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None:
            check_tensor(name, value, like=x)
            check_shape(name, value, x.shape[-1:], "like the last dimension of x")
    check_number("eps", eps, minimum=0.0)


@layer_norm.backward()
def _(
    grad: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    needs_x: bool,
    needs_weight: bool,
    needs_bias: bool,
    eps: float,
) -> list[Tensor]:
    needs = needs_x, needs_weight, needs_bias
    return _gradients(Formula(float(eps), centred=True), grad, grad_total, (x, weight, bias), needs)


def rms_formula(eps: float, offset: float, casting: str) -> Formula:
    return Formula(float(eps), float(offset), rounds_first=casting == "llama")


def rms_dtype(dtype: torch.dtype, weight: Tensor | Buffer | None, casting: str) -> torch.dtype:
    return torch.promote_types(dtype, weight.dtype) if weight is not None and casting == "llama" else dtype


def _gradients(
    formula: Formula, grad: Tensor, grad_total: Tensor | None, inputs: Inputs, needs: Needs
) -> list[Tensor]:
    (x, weight, _), pairs = inputs, zip(inputs, needs, strict=True)
    gradients = [tensor.new_empty(tensor.shape) for tensor, need in pairs if need and tensor is not None]
    _backward(formula, grad, grad_total, x, weight, spread(gradients, needs))
    return gradients


def plan_forward(
    plan: Plan,
    formula: Formula,
    x: Buffer,
    residual: Buffer | None,
    weight: Buffer | None,
    bias: Buffer | None,
    out: Buffer,
    total: Buffer | None,
) -> None:
    inputs = plan.rows(x), residual and plan.rows(residual)
    parameters = weight and plan.unit_stride(weight), bias and plan.unit_stride(bias)
    plan.kernels(__package__).forward(plan, Forward(formula, *x.extent, *inputs, *parameters, out, total))


_forward = planned(plan_forward)


@planned
def _backward(
    plan: Plan,
    formula: Formula,
    grad: Buffer,
    grad_total: Buffer | None,
    x: Buffer,
    weight: Buffer | None,
    gradients: Sequence[Buffer | None],
) -> None:
    (dx, d_weight, d_bias), (rows, width) = gradients, x.extent
    inputs = plan.rows(grad), plan.rows(grad_total) if grad_total and dx else None, plan.rows(x)
    work = Backward(formula, rows, width, *inputs, weight and plan.unit_stride(weight), dx, d_weight, d_bias)
    plan.kernels(__package__).backward(plan, work)
