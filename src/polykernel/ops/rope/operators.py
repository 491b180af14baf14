"""The rope operator. It is linear in q and k, so backward is the same kernel and saves only the tables."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...runtime.plan import Buffer, Plan
from .._checks import check_int, check_shape, check_tensor
from .._gradients import pull_back, spread
from .._op import Derivative, Gradients, Needs, operator
from .._plans import planned
from .._shards import Shards
from . import reference
from .layout import Turn, arrange, head_axis

Pair = tuple[Tensor, Tensor]


def _head_axes(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int, interleaved: bool
) -> list[int]:
    return [unsqueeze_dim % q.dim()] if q.dim() == k.dim() == cos.dim() + 1 else []


@operator(reference=reference.rope, shards=Shards(2, _head_axes), behind_one_output=["q", "k"])
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int, interleaved: bool) -> Pair:
    dtype = torch.promote_types(cos.dtype, sin.dtype)
    new_q, new_k = (empty_result(x, cos, torch.promote_types(x.dtype, dtype)) for x in (q, k))
    launch_rotation([q, k, cos, sin], [new_q, new_k], Turn(unsqueeze_dim, interleaved))
    return new_q, new_k


@rope.check
def check_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int, interleaved: bool) -> None:
    check_tensor("q", q, min_dims=2)
    check_tensor("k", k, like=q, min_dims=2)
    check_tables(q, cos, sin, unsqueeze_dim, interleaved)
    check_tables_fit("q", q.shape, cos, unsqueeze_dim)
    check_tables_fit("k", k.shape, cos, unsqueeze_dim)


def check_tables(x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int, interleaved: bool) -> None:
    check_tensor("cos", cos, like=x, min_dims=1)
    check_tensor("sin", sin, like=x)
    check_shape("sin", sin, cos.shape, "like cos")
    if not isinstance(interleaved, bool):
        raise TypeError(f"interleaved must be a bool; got {type(interleaved).__name__}")
    check_int("unsqueeze_dim", unsqueeze_dim)
    if not -cos.dim() - 1 <= unsqueeze_dim < cos.dim() or unsqueeze_dim == -1:
        raise ValueError(
            f"unsqueeze_dim must precede the last of cos's {cos.dim()} dimensions; got {unsqueeze_dim}"
        )
    if cos.shape[-1] % 2:
        raise ValueError(f"cos must have an even last dimension; got shape {tuple(cos.shape)}")


@rope.accepts
def has_same_tokens(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int, interleaved: bool
) -> bool:
    heads = head_axis(cos.dim(), unsqueeze_dim)
    if q.dim() > 4 or q.dim() != k.dim():
        return False
    return all(q.shape[axis] == k.shape[axis] for axis in range(-q.dim(), -1) if axis != heads)


@rope.derivative
def _(
    needs: Needs,
    result: Pair,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    unsqueeze_dim: int,
    interleaved: bool,
) -> Derivative:
    needs_q, needs_k, needs_cos, needs_sin, *_ = needs
    options = unsqueeze_dim, interleaved, is_swapped(q), is_swapped(k), q.dtype, k.dtype

    def backward(
        grad_q: Tensor | None, grad_k: Tensor | None, cos: Tensor, sin: Tensor, *inputs: Tensor
    ) -> Gradients:
        d_q = d_k = None
        if (used := grad_k if grad_q is None else grad_q) is not None and (needs_q or needs_k):
            if grad_q is None or grad_k is None:
                # The kernel always turns two tensors; an unused output's place gets one head of the other.
                heads = head_axis(cos.dim(), unsqueeze_dim)
                used = used.narrow(heads, 0, min(1, used.shape[heads]))
            d_q, d_k = _rope_backward(
                used if grad_q is None else grad_q, used if grad_k is None else grad_k, cos, sin, *options
            )
        d_q = d_q if needs_q and grad_q is not None else None
        d_k = d_k if needs_k and grad_k is not None else None
        if not inputs:
            return d_q, d_k
        q, k = inputs
        rotated = partial(reference.rope, q, k, unsqueeze_dim=unsqueeze_dim, interleaved=interleaved)
        wanted = needs_cos, needs_sin
        return d_q, d_k, *spread(pull_back(rotated, (cos, sin), wanted, grad_q, grad_k), wanted)

    if needs_cos or needs_sin:
        return Derivative(backward, (cos, sin, q, k))
    return Derivative(backward, (cos, sin), constants(result, needs_q, needs_k))


def _cast_reference(*args: Any) -> Pair:
    q, k = reference.rope(*args[:-1])
    return q.to(args[-1]), k.to(args[-1])


@operator(reference=_cast_reference, behind_one_output=["q", "k"])
def cast_rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int, interleaved: bool, dtype: torch.dtype
) -> Pair:
    """With fp32 results rounded to `dtype`, as autocast would round them next."""
    new_q, new_k = empty_result(q, cos, dtype), empty_result(k, cos, dtype)
    launch_rotation([q, k, cos, sin], [new_q, new_k], Turn(unsqueeze_dim, interleaved))
    return new_q, new_k


cast_rope.extends(rope)


def _transposed_reference(
    grad_q: Tensor, grad_k: Tensor, cos: Tensor, sin: Tensor, axis: int, interleaved: bool, *_: object
) -> list[Tensor]:
    cos, sin = cos.unsqueeze(axis), sin.unsqueeze(axis)
    return [reference.rotate(grad, cos, sin, interleaved, transposed=True) for grad in (grad_q, grad_k)]


@operator(reference=_transposed_reference)
def _rope_backward(
    grad_q: Tensor,
    grad_k: Tensor,
    cos: Tensor,
    sin: Tensor,
    unsqueeze_dim: int,
    interleaved: bool,
    q_swapped: bool,
    k_swapped: bool,
    q_dtype: torch.dtype,
    k_dtype: torch.dtype,
) -> list[Tensor]:
    # Each gradient takes its input's order, so that undoing the model's transpose copies nothing.
    gradients = [empty_heads(grad_q, q_swapped, q_dtype), empty_heads(grad_k, k_swapped, k_dtype)]
    launch_rotation([grad_q, grad_k, cos, sin], gradients, Turn(unsqueeze_dim, interleaved, transposed=True))
    return gradients


@planned
def launch_rotation(plan: Plan, inputs: list[Buffer], outputs: list[Buffer], turn: Turn) -> None:
    plan.kernels(__package__).rotate(plan, arrange(plan, inputs, outputs, turn))


def constants(result: Pair, q_varies: bool, k_varies: bool) -> list[Tensor]:
    q, k = result
    return [q] * (not q_varies) + [k] * (not k_varies)


def is_swapped(x: Tensor) -> bool:
    """Whether `x` is a transpose of its two middle axes, as attention's queries and keys are."""
    strides = x.stride()
    return len(strides) > 2 and bool(0 < strides[-3] < strides[-2])


def empty_result(x: Tensor, cos: Tensor, dtype: torch.dtype) -> Tensor:
    """As in eager code: a whole rotation keeps its input's order, and a partial one is concatenated."""
    return empty_heads(x, is_swapped(x) and cos.shape[-1] == x.shape[-1], dtype)


def empty_heads(like: Tensor, swapped: bool, dtype: torch.dtype) -> Tensor:
    order = list(range(like.dim()))
    if swapped:
        order[-3], order[-2] = order[-2], order[-3]
    return torch.empty_permuted(like.shape, order, dtype=dtype, device=like.device)


def check_tables_fit(name: str, heads: Sequence[int], cos: Tensor, unsqueeze_dim: int) -> None:
    shape = list(cos.shape)
    shape.insert(len(shape) + 1 + head_axis(cos.dim(), unsqueeze_dim), 1)
    leading = zip(shape[-2::-1], heads[-2::-1], strict=False)
    if len(shape) > len(heads) or shape[-1] > heads[-1] or any(a != 1 and a != b for a, b in leading):
        raise ValueError(
            f"cos, of shape {tuple(shape)} after unsqueeze_dim={unsqueeze_dim}, must broadcast to {name}, "
            f"of shape {tuple(heads)}, and be no wider than its heads"
        )
