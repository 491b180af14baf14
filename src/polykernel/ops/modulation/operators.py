"""modulate, gated_add and gated_add_modulate: three signatures over one forward and one backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.plan import Buffer, Plan
from .._checks import check_number, check_shape, check_tensor
from .._gradients import spread
from .._op import Derivative, Gradients, Needs, operator
from .._plans import planned
from . import reference
from .layout import Backward, Formula, Forward, Wanted, extent_of, sample_axes, tokens_of
from .reference import promoted

NORMS = (None, "layer", "rms")
Dtype = torch.dtype | None


def has_kernel_layout(x: Tensor, vector: Tensor, *others: Tensor | None) -> bool:
    """Whether these scales, shifts and gates have a row for each of the same samples of `x`."""
    if not 0 < vector.dim() <= x.dim() or sample_axes(x.shape, vector.shape) is None:
        return False
    return all(each is None or each.shape == vector.shape for each in others)


@operator(reference=reference.modulate)
def modulate(
    x: Tensor, scale: Tensor, shift: Tensor | None, norm: str | None, eps: float, offset: float, dtype: Dtype
) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype or promoted(x, scale))
    _forward(Formula(norm, float(eps), float(offset)), x, None, None, scale, shift, None, out)
    return out


@modulate.check
def _check_modulate(
    x: Tensor, scale: Tensor, shift: Tensor | None, norm: str | None, eps: float, offset: float, dtype: Dtype
) -> None:
    check_tensor("x", x, min_dims=1)
    _check_vector("scale", scale, x)
    if shift is not None:
        _check_vector("shift", shift, x)
    if not isinstance(norm, str | None) or norm not in NORMS:
        raise ValueError(f"norm must be None, 'layer' or 'rms'; got {norm!r}")
    check_number("eps", eps, minimum=0.0)
    check_number("offset", offset)
    _check_dtype(dtype)


def _modulates(x: Tensor, scale: Tensor, shift: Tensor | None, *_: Any, **__: Any) -> bool:
    return has_kernel_layout(x, scale, shift) and (shift is None or shift.dtype == scale.dtype)


modulate.accepts(_modulates)


@modulate.derivative
def _(
    needs: Needs,
    result: Tensor,
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    norm: str | None,
    eps: float,
    offset: float,
    dtype: Dtype,
) -> Derivative:
    wanted = needs[:3]
    options: Any = x.dtype if wanted[0] else None, None, *wanted[1:], norm, eps, offset

    def backward(grad: Tensor, x: Tensor | None, scale: Tensor) -> Gradients:
        return spread(modulate_backward(grad, None, x, scale, None, None, *options), wanted)

    return Derivative(backward, (x if norm or wanted[1] else None, scale))


@operator(reference=reference.gated_add)
def gated_add(residual: Tensor, gate: Tensor, x: Tensor, dtype: Dtype) -> Tensor:
    total = x.new_empty(x.shape, dtype=dtype or promoted(residual, gate, x))
    _forward(Formula(), residual, x, gate, None, None, total, None)
    return total


@gated_add.check
def _check_gated_add(residual: Tensor, gate: Tensor, x: Tensor, dtype: Dtype) -> None:
    check_tensor("x", x, min_dims=1)
    check_tensor("residual", residual, like=x)
    check_shape("residual", residual, x.shape, "like x")
    _check_vector("gate", gate, x)
    _check_dtype(dtype)


gated_add.accepts(lambda residual, gate, x, dtype: has_kernel_layout(x, gate))


@gated_add.derivative
def _(needs: Needs, result: Tensor, residual: Tensor, gate: Tensor, x: Tensor, dtype: Dtype) -> Derivative:
    needs_residual, needs_gate, needs_x = needs[:3]
    options = None, x.dtype if needs_x else None, False, False, None, 0.0, 0.0

    def backward(grad: Tensor, gate: Tensor | None, x: Tensor | None) -> Gradients:
        found = [] if gate is None else modulate_backward(None, grad, None, None, gate, x, *options)
        d_x, d_gate = spread(found, (needs_x, needs_gate))
        return grad if needs_residual else None, d_gate, d_x

    return Derivative(backward, (gate if needs_gate or needs_x else None, x if needs_gate else None))


@operator(reference=reference.gated_add_modulate, behind_one_output=["scale", "shift"])
def gated_add_modulate(
    residual: Tensor,
    gate: Tensor,
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    norm: str | None,
    eps: float,
    offset: float,
    dtype: Dtype,
) -> tuple[Tensor, Tensor]:
    out = x.new_empty(x.shape, dtype=dtype or promoted(residual, gate, x, scale))
    total = x.new_empty(x.shape, dtype=promoted(residual, gate, x))
    _forward(Formula(norm, float(eps), float(offset)), residual, x, gate, scale, shift, total, out)
    return out, total


@gated_add_modulate.check
def _(residual: Tensor, gate: Tensor, x: Tensor, *modulation: Any, **_: Any) -> None:
    _check_gated_add(residual, gate, x, None)
    _check_modulate(x, *modulation)


@gated_add_modulate.accepts
def _(
    residual: Tensor, gate: Tensor, x: Tensor, scale: Tensor, shift: Tensor | None, *_: Any, **__: Any
) -> bool:
    return gate.shape == scale.shape and _modulates(x, scale, shift)


@gated_add_modulate.derivative
def _(
    needs: Needs,
    result: tuple[Tensor, Tensor],
    residual: Tensor,
    gate: Tensor,
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    norm: str | None,
    eps: float,
    offset: float,
    dtype: Dtype,
) -> Derivative:
    needs_residual, needs_gate, needs_x, needs_scale, needs_shift = needs[:5]
    total, residual_dtype, x_dtype = result[1], residual.dtype, x.dtype if needs_x else None

    def backward(grad: Tensor | None, grad_total: Tensor | None, *saved: Any) -> Gradients:
        is_used = grad is not None
        wanted = (
            needs_residual and is_used,
            needs_x,
            needs_gate,
            needs_scale and is_used,
            needs_shift and is_used,
        )
        options: Any = residual_dtype if wanted[0] else None, x_dtype, *wanted[3:], norm, eps, offset
        found = modulate_backward(grad, grad_total, *saved, *options) if any(wanted) else []
        d_residual, d_x, d_gate, *d_vectors = spread(found, wanted)
        return grad_total if needs_residual and not is_used else d_residual, d_gate, d_x, *d_vectors

    saved = total, scale, gate, x if needs_gate else None
    return Derivative(backward, saved, () if any(needs[:3]) else (total,))


@operator(reference=reference.gradients)
def modulate_backward(
    grad: Tensor | None,
    grad_total: Tensor | None,
    total: Tensor | None,
    scale: Tensor | None,
    gate: Tensor | None,
    branch: Tensor | None,
    total_dtype: Dtype,
    branch_dtype: Dtype,
    needs_scale: bool,
    needs_shift: bool,
    norm: str | None,
    eps: float,
    offset: float,
) -> list[Tensor]:
    """Those of the sum and the branch that have a dtype, the gate's if `branch` is given, and the others."""
    like = grad_total if grad is None else grad
    assert like is not None
    found = [like.new_empty(like.shape, dtype=each) if each else None for each in (total_dtype, branch_dtype)]
    for vector, need in ((gate, branch is not None), (scale, needs_scale), (scale, needs_shift)):
        found.append(vector.new_empty(vector.shape) if need and vector is not None else None)
    _backward(Formula(norm, float(eps), float(offset)), grad, grad_total, total, branch, gate, scale, found)
    return [each for each in found if each is not None]


def _check_vector(name: str, value: Tensor, x: Tensor) -> None:
    check_tensor(name, value, like=x, min_dims=1)
    pairs = zip(value.shape[::-1], x.shape[::-1], strict=False)
    if value.dim() > x.dim() or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(f"{name} must broadcast to x's shape {tuple(x.shape)}; got {tuple(value.shape)}")


def _check_dtype(dtype: object) -> None:
    is_valid = isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize > 1
    if dtype is not None and not is_valid:
        raise TypeError(f"dtype must be None, or a floating-point dtype of 16 bits or more; got {dtype!r}")


@planned
def _forward(
    plan: Plan,
    formula: Formula,
    x: Buffer,
    branch: Buffer | None,
    gate: Buffer | None,
    scale: Buffer | None,
    shift: Buffer | None,
    total: Buffer | None,
    out: Buffer | None,
) -> None:
    axes = _axes(x, gate or scale)
    matrices = tokens_of(plan, x, axes), branch and tokens_of(plan, branch, axes)
    vectors = gate and plan.rows(gate), scale and plan.rows(scale), shift and plan.rows(shift)
    work = Forward(formula, extent_of(x, axes), *matrices, *vectors, total, out)
    plan.kernels(__package__).forward(plan, work)


@planned
def _backward(
    plan: Plan,
    formula: Formula,
    grad: Buffer | None,
    grad_total: Buffer | None,
    total: Buffer | None,
    branch: Buffer | None,
    gate: Buffer | None,
    scale: Buffer | None,
    gradients: Sequence[Buffer | None],
) -> None:
    like = grad or grad_total
    assert like is not None
    if grad is None:
        formula, total, scale = Formula(), None, None
    axes = _axes(like, gate or scale)
    grads = grad and tokens_of(plan, grad, axes), grad_total and tokens_of(plan, grad_total, axes)
    saved = total and tokens_of(plan, total, axes), branch and tokens_of(plan, branch, axes)
    vectors = gate and plan.rows(gate), scale and plan.rows(scale)
    work = Backward(formula, extent_of(like, axes), *grads, *saved, *vectors, Wanted(*gradients))
    plan.kernels(__package__).backward(plan, work)


def _axes(x: Buffer, vector: Buffer | None) -> int:
    axes = vector and sample_axes(x.shape, vector.shape)
    assert axes is not None
    return axes
