"""`linear` and its gradients, as the autograd functions here need them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.nn.functional import linear


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    if _is_any_autocast_enabled() and torch.is_autocast_enabled(kind := x.device.type):
        return torch.get_autocast_dtype(kind)
    return None


def cast(tensors: Sequence[Tensor | None], dtype: torch.dtype) -> list[Tensor | None]:
    return [tensor if tensor is None else tensor.to(dtype) for tensor in tensors]


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # With a bias the result is a view, which as a function's output could not be changed in place.
    return linear(x, weight) if bias is None else linear(x, weight, bias).detach()


def rows_of(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])
