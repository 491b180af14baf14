"""What both implementations of the adapters' products do."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

Masks = Sequence[Tensor | None]
"""For each adapter, in bytes, the elements of the input that its dropout keeps."""


class Adapter(NamedTuple):
    """It adds `scale * linear(linear(dropout(x), down), up, bias)`."""

    down: Tensor
    up: Tensor
    bias: Tensor | None
    scale: float
    dropout: float


Member = tuple[int, Adapter]
"""With its layer's index among those that share the input."""


class Products(Protocol):
    """Of one call. Tensors are matrices. The narrow ones, as wide as the ranks, mean something only here."""

    count: int
    """Of the narrow tensors."""
    copies: Any
    """The adapters in the call's dtype, made once for forward, recomputation and backward; or None."""

    def narrow(self, x: Tensor, masks: Masks) -> Sequence[Tensor]: ...

    def write(
        self,
        outputs: Sequence[Tensor],
        narrow: Sequence[Tensor],
        biases: Sequence[Any],
        *,
        adds: bool = False,
    ) -> None:
        """Each output that has an adapter gets the products and its bias. If it `adds`, there is no bias."""

    def narrow_gradients(self, grads: Sequence[Any]) -> Sequence[Tensor]:
        """The `grads` of unused outputs are None."""

    def write_input_gradient(
        self, d_x: Tensor, d_narrow: Sequence[Tensor], masks: Masks, *, adds: bool = False
    ) -> None: ...

    def gradients(
        self,
        grads: Sequence[Any],
        x: Tensor,
        narrow: Sequence[Tensor],
        d_narrow: Sequence[Tensor],
        masks: Masks,
    ) -> Sequence[Any]:
        """Those of each adapter's `down`, and then of each `up`."""


def dropout_mask(like: Tensor, shape: Sequence[int], dropout: float) -> Tensor:
    return like.new_empty(shape, dtype=torch.bool).bernoulli_(1 - dropout).view(torch.uint8)
