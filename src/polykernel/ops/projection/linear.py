"""`linear` and its gradients, as the autograd functions here need them."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..._compat.versions import unchanged, version_of
from .. import gemm
from .._gemm import addmm_, linear, mm

Product = Callable[[Tensor, Tensor], Tensor]
MOST_COPIES = 2**14
_copies: dict[int, StorageWeakRef] = {}  # By the parameter's id.


def cast_once(parameters: Sequence[Tensor | None], dtype: torch.dtype) -> list[Any] | None:
    """None if autograd still holds an earlier copy. One in autocast's cache then serves all further calls."""
    if any(id(p) in _copies and not _copies[id(p)].expired() for p in parameters):
        return None
    if len(_copies) > MOST_COPIES:
        _copies.clear()
    copies = [p if p is None else p.to(dtype) for p in parameters]
    for parameter, copy in zip(parameters, copies, strict=True):
        if copy is not None and copy is not parameter:
            _copies[id(parameter)] = StorageWeakRef(copy.untyped_storage())
    return copies


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # With a bias the result is a view, which as a function's output could not be changed in place.
    return linear(x, weight) if bias is None else linear(x, weight, bias).detach()


def rows_of(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])  # A batched gradient has no `flatten`.


def note_versions(ctx: Any, tensors: Sequence[Tensor]) -> None:
    ctx.versions = [*map(ref, tensors)], [*map(version_of, tensors)]


def saved_tensors(ctx: Any, reads: Callable[[], Sequence[bool]]) -> Sequence[Any]:
    """Autograd refuses all if one has changed, even one that goes unread and that eager would not mind."""
    try:
        saved: Sequence[Any] = ctx.saved_tensors
    except RuntimeError:
        saved = [unchanged(*kept) for kept in zip(*ctx.versions, strict=True)]
        if any(read and tensor is None for read, tensor in zip(reads(), saved, strict=False)):
            raise
    return saved


def linear_gradients(
    grads: Sequence[Any],
    x: Any,
    weights: Sequence[Tensor],
    needs: Sequence[bool],
    is_ordinary: bool,
    of_weights: Product = mm,
) -> list[Any]:
    """Of the rows of `x`, and then of each layer's weight and bias."""
    gradients: list[Any] = []
    used_grads, used_weights = [], []
    for grad, weight, needs_weight, needs_bias in zip(grads, weights, needs[1::2], needs[2::2], strict=True):
        if grad is None:
            gradients += None, None
            continue
        used_grads.append(grad := rows_of(grad))
        used_weights.append(weight)
        gradients += of_weights(grad.t(), x) if needs_weight else None, grad.sum(0) if needs_bias else None
    d_x = input_gradient(used_grads, used_weights, is_ordinary) if needs[0] and used_grads else None
    return [d_x, *gradients]


def input_gradient(grads: Sequence[Tensor], weights: Sequence[Tensor], is_ordinary: bool) -> Tensor:
    """Of layers on one input. The GEMMs themselves sum it."""
    if is_ordinary and (total := gemm.summed(grads, weights)) is not None:
        return total
    total = mm(grads[0], weights[0])
    for grad, weight in zip(grads[1:], weights[1:], strict=True):
        total = addmm_(total, grad, weight) if is_ordinary else torch.addmm(total, grad, weight)
    return total
