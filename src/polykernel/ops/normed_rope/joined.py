"""One tensor's norm and rotation. Its tokens may come in two parts, each with a norm of its own.

Each part is one launch, which reads its own rows of the tables and writes its own rows of the result.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from ...runtime.plan import Buffer, Plan
from .._checks import check_shape, check_tensor
from .._gradients import pull_back, spread
from .._op import Derivative, Gradients, Needs, operator
from .._plans import planned
from ..norm.operators import check_rms_norm, rms_dtype, rms_formula
from ..rope.layout import Turn
from ..rope.one import check_alternating
from ..rope.operators import check_tables, check_tables_fit, empty_heads, is_swapped
from . import reference
from .layout import NormedRope, Options, Side
from .operators import WIDEST_HEAD

# The input and its weight, and in backward the gradient of each.
PartBuffers = tuple[Buffer, Buffer, Buffer | None, Buffer | None]


class Operands(NamedTuple):
    x: Tensor
    weight: Tensor
    more: Tensor | None
    more_weight: Tensor | None
    cos: Tensor
    sin: Tensor

    @property
    def parts(self) -> list[tuple[Tensor, Tensor]]:
        if self.more is None or self.more_weight is None:
            return [(self.x, self.weight)]
        return [(self.x, self.weight), (self.more, self.more_weight)]


def _reference(of: Operands, options: Options, alternating: bool) -> Tensor:
    return reference.joined_rms_norm_rope(*of, *options, alternating)


@operator(reference=_reference)
def joined_rms_norm_rope(of: Operands, options: Options, alternating: bool) -> Tensor:
    dtype = rms_dtype(of.x.dtype, of.weight, options.casting)
    if of.more is None:
        result = empty_heads(of.x, is_swapped(of.x) and of.cos.shape[-1] == of.x.shape[-1], dtype)
    else:
        result = of.x.new_empty(_joined_shape(of, options), dtype=dtype)
    _launch([(*part, None, None) for part in of.parts], result, of.cos, of.sin, options, alternating)
    return result


@joined_rms_norm_rope.check
def _(of: Operands, options: Options, alternating: bool) -> None:
    check_rms_norm(of.x, of.weight, options.eps, options.offset, options.casting)
    check_tables(of.x, of.cos, of.sin, options.unsqueeze_dim, options.interleaved)
    check_alternating(options.interleaved, alternating)
    if (of.x.dim(), of.cos.dim()) != (4, 3) or options.unsqueeze_dim not in (1, 2):
        raise ValueError("x must have four dimensions and cos three, and unsqueeze_dim must be 1 or 2")
    if (of.more is None) != (of.more_weight is None):
        raise ValueError("more and more_weight must be given together")
    if of.more is not None:
        check_tensor("more", of.more, like=of.x, min_dims=4)
        check_rms_norm(of.more, of.more_weight, options.eps, options.offset, options.casting)
        shape, tokens = [*of.x.shape], 3 - options.unsqueeze_dim
        shape[tokens] = of.more.shape[tokens]
        check_shape("more", of.more, tuple(shape), "like x but for its tokens")
    check_tables_fit("x", _joined_shape(of, options), of.cos, options.unsqueeze_dim)


@joined_rms_norm_rope.accepts
def _(of: Operands, options: Options, alternating: bool) -> bool:
    size, (last, weight) = of.x.shape[-1], of.parts[-1]
    are_alike = (last.dtype, weight.dtype) == (of.x.dtype, of.weight.dtype)
    return bool(are_alike and size % 2 == 0 and size <= WIDEST_HEAD)


@joined_rms_norm_rope.derivative
def _(needs: Needs, result: Tensor, of: Operands, options: Options, alternating: bool) -> Derivative:
    places = range(2 * len(of.parts))
    needs_weights = any(needs[place] for place in places[1::2])

    def backward(grad: Tensor, *saved: Tensor) -> Gradients:
        of = Operands(*saved)
        gradients: list[Tensor | None] = [None] * len(of)
        if any(needs[place] for place in places):
            found = _joined_rms_norm_rope_backward(grad, needs_weights, of, options, alternating)
            for place, gradient in zip(places if needs_weights else places[::2], found, strict=True):
                gradients[place] = gradient if needs[place] else None
        if tables := [place for place in (4, 5) if needs[place]]:
            gradients[4:] = spread(_pull_back(grad, tables, of, options, alternating), needs[4:6])
        return gradients

    return Derivative(backward, of)


def _pull_back(
    grad: Tensor, places: Sequence[int], of: Operands, options: Options, alternating: bool
) -> list[Tensor]:
    needs = [place in places for place in range(len(of))]
    return pull_back(lambda *tensors: _reference(Operands(*tensors), options, alternating), of, needs, grad)


def _gradients(
    grad: Tensor, weights: bool, of: Operands, options: Options, alternating: bool
) -> list[Tensor]:
    return _pull_back(grad, range(0, 2 * len(of.parts), 1 if weights else 2), of, options, alternating)


@operator(reference=_gradients)
def _joined_rms_norm_rope_backward(
    grad: Tensor, needs_weights: bool, of: Operands, options: Options, alternating: bool
) -> list[Tensor]:
    parts = [
        (
            x,
            weight,
            empty_heads(x, is_swapped(x), x.dtype),
            weight.new_empty(weight.shape) if needs_weights else None,
        )
        for x, weight in of.parts
    ]
    _launch(parts, grad, of.cos, of.sin, options, alternating)
    return [gradient for part in parts for gradient in part[2:] if gradient is not None]


@planned
def _launch(
    plan: Plan,
    parts: list[PartBuffers],
    whole: Buffer,
    cos: Buffer,
    sin: Buffer,
    options: Options,
    alternating: bool,
) -> None:
    """`whole` is the result, or in backward its gradient."""
    eps, offset, casting, unsqueeze_dim, interleaved = options
    formula, turn = rms_formula(eps, offset, casting), Turn(unsqueeze_dim, interleaved, False, alternating)
    whole, cos, sin = map(plan.unit_stride, (whole, cos, sin))  # A copy must be of all the rows.
    kernels, tokens, start = plan.kernels(__package__), 3 - unsqueeze_dim, 0
    for x, weight, d_x, d_weight in parts:
        rows = start, x.shape[tokens]
        own, dtype = _narrow(whole, tokens, *rows), rms_dtype(x.dtype, weight, casting)
        side = Side(x, plan.unit_stride(weight), dtype, d_x or own, d_x and own, d_weight)
        work = NormedRope(formula, (side,), _narrow(cos, 1, *rows), _narrow(sin, 1, *rows), turn)
        (kernels.backward if d_x else kernels.forward)(plan, work)
        start = sum(rows)


def _narrow(buffer: Buffer, axis: int, start: int, length: int) -> Buffer:
    if buffer.shape[axis] == 1:  # It may be broadcast.
        return buffer
    shape = (*buffer.shape[:axis], length, *buffer.shape[axis + 1 :])
    return replace(buffer.shifted(start * buffer.strides[axis]), shape=shape)


def _joined_shape(of: Operands, options: Options) -> list[int]:
    shape, tokens = [*of.x.shape], 3 - options.unsqueeze_dim
    shape[tokens] += 0 if of.more is None else of.more.shape[tokens]
    return shape
