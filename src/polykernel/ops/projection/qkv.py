"""Attention's three projections, with the rotation of queries and keys and any norms before it."""

from collections.abc import Sequence
from operator import and_
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled

from ..._compat.engine import wanted_gradients
from ..._compat.unused_outputs import has_gradient_hooks, pass_over_unused
from .._context import dense
from .._gemm import linear
from .._gradients import autograd_function
from ..normed_rope.operators import Operands, Options, rms_norm_rope
from ..rope.operators import rope
from .conditions import is_ordinary_backward
from .linear import apply_linear, linear_gradients, note_versions, saved_tensors


class Rotation(NamedTuple):
    shape: tuple[int, ...]  # Batch, tokens, -1 and a head's size.
    tables: tuple[Tensor, Tensor]  # They need no gradients.
    options: Options


def project_qkv(x: Tensor, parameters: Sequence[Any], rotation: Rotation) -> list[Tensor] | None:
    """`parameters` are three weights and biases, and then any norms' weights. None if they must go apart."""
    if is_grad_enabled():
        fits = parameters[0].requires_grad and not (x.is_leaf or has_gradient_hooks(parameters))
        return [*_apply(x, *parameters, rotation)] if fits else None
    operator, args = _rotary_call(x, parameters, rotation)
    return [*operator(*args), linear(x, parameters[4], parameters[5])]


def _heads(x: Tensor, weight: Tensor, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    return linear(x, weight, bias).view(shape).transpose(1, 2)


def _rotary_call(x: Tensor, parameters: Sequence[Any], rotation: Rotation) -> tuple[Any, tuple[Any, ...]]:
    (q_weight, q_bias, k_weight, k_bias, _, _, *norms), (shape, tables, options) = parameters, rotation
    q, k = _heads(x, q_weight, q_bias, shape), _heads(x, k_weight, k_bias, shape)
    if norms:
        return rms_norm_rope, (Operands(q, k, *norms, *tables), options)  # type: ignore[call-arg]
    return rope, (q, k, *tables, 1, options.interleaved)


def _forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
    operator, args = _rotary_call(x, parameters[:-1], rotation := parameters[-1])
    needs, rotated, ctx.shape = ctx.needs_input_grad, operator(*args), rotation.shape
    ctx.pull_back, saved, _ = operator.derive((True, True, *needs[7:-1], False, False), rotated, *args)
    ctx.save_for_backward(*(saved := (x, *parameters[:6:2], *saved)))
    note_versions(ctx, saved)
    ctx.set_materialize_grads(False)
    return *rotated, apply_linear(x, parameters[4], parameters[5])


def _backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
    (d_q, d_k, d_v), needs, again = dense(grads), wanted_gradients(ctx), is_grad_enabled()
    used = d_q is not None, d_k is not None, d_v is not None
    turned, reads_x = used[0] or used[1], any(map(and_, used, needs[1::2]))
    reads = reads_x or again, *(again or (needs[0] and each) for each in used), *[turned] * 6
    x, q_weight, k_weight, v_weight, *saved = saved_tensors(ctx, lambda: reads)
    if again and len(saved) > 2:  # The norms' saved inputs have no graph.
        saved[:2] = _heads(x, q_weight, None, ctx.shape), _heads(x, k_weight, None, ctx.shape)
    d_q, d_k, *of_norms = ctx.pull_back(d_q, d_k, *saved) if turned else [None] * (len(needs) - 6)
    flat = [d if d is None else d.transpose(1, 2).reshape(*ctx.shape[:3]) for d in (d_q, d_k)]
    rows, weights = x.flatten(0, -2) if reads_x else None, (q_weight, k_weight, v_weight)
    d_x, *gradients = linear_gradients((*flat, d_v), rows, weights, needs[:7], is_ordinary_backward(grads))
    gradients = [d_x if d_x is None else d_x.view(ctx.shape[:3]), *gradients, *of_norms, None]
    if not all(used):
        pass_over_unused(ctx, gradients, ctx.needs_input_grad)
    return tuple(gradients)


_apply = autograd_function("qkv_projection", _forward, _backward)
