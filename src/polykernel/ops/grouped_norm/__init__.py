"""Group norm with the activation after it. Only the input and each group's statistics are saved."""

import torch
from torch import Tensor

from .._context import widens_under_autocast
from . import operators


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    """`torch.nn.functional.group_norm`, and then the activation, which is None or "silu".

    Like torch's, the result is fp32 under a GPU's autocast. It is channels-last if `x` is, on every device.

    >>> group_norm(torch.tensor([[[3.0, 1.0], [0.0, 8.0]]]), 2, eps=0.0)
    tensor([[[ 1., -1.],
             [-1.,  1.]]])
    """
    dtype = torch.float32 if widens_under_autocast(x) else None
    return operators.group_norm(x, weight, bias, num_groups, eps, activation, dtype)[0]
