"""`linear` and its gradients, as the autograd functions here need them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import linear

MOST_COPIES = 2**14
_copies: dict[int, StorageWeakRef] = {}  # By the parameter's id.


def cast_once(parameters: Sequence[Tensor | None], dtype: torch.dtype) -> list[Tensor | None] | None:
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
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])
