"""The gated activation of GPT-OSS's experts."""

from torch import Tensor

from .._dispatch import Dispatcher
from .operators import ClampedSwiglu

_CLAMPED_SWIGLU = Dispatcher[Tensor](ClampedSwiglu())


def clamped_swiglu(x: Tensor, alpha: float = 1.702, limit: float = 7.0) -> Tensor:
    """`gate * sigmoid(alpha * gate) * (linear + 1)`, where gate and linear alternate in the last dimension.

    First the gate is clamped to at most `limit`, and the linear part to between `-limit` and `limit`. As with
    `torch.clamp`, a value at the limit has a gradient, and NaN stays NaN and has none.

    >>> import torch
    >>> clamped_swiglu(torch.tensor([100.0, 1.0, 100.0, -100.0]), alpha=10.0)
    tensor([ 14., -42.])
    """
    return _CLAMPED_SWIGLU.call(x, alpha, limit)
