"""The products by kernels of ours: one call for all of a group's adapters, where torch takes several each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...hardware import describe
from ...runtime import backends
from ...runtime.plan import backend_module
from .._context import backend_for
from .._plans import new_cache
from .products import Masks, Member

MOST_ADAPTERS, MOST_RANK = 3, 64
_SERVED = new_cache()


class Sizes(NamedTuple):
    """Of a group's adapters. Their copies lie end to end: the `down`s, then the `up`s."""

    rank: int
    width: int  # Of the input.
    heights: tuple[int, ...]  # The widths of the outputs.
    scales: tuple[float, ...]  # With dropout's.
    dtype: torch.dtype

    @property
    def counts(self) -> list[int]:
        return [self.rank * size for size in (*[self.width] * len(self.heights), *self.heights)]


def has_kernels(members: Sequence[Member], dtype: torch.dtype, device: torch.device) -> bool:
    """They take one adapter for each layer, all of one rank and dtype, and all with dropout or none."""
    if not members:
        return False
    if (key := (backends.forced, device, dtype)) not in _SERVED:
        # fp32 would be multiplied without tensor cores. In the interpreter it shows more of the logic.
        is_served = dtype.itemsize == 2 or (dtype is torch.float32 and device.type == "cpu")
        is_served = is_served and backend_for(key[0], device, (dtype,)) == "triton"
        _SERVED[key] = is_served and describe(device).adapter_tiles is not None
    if not _SERVED[key] or not len({index for index, _ in members}) == len(members) <= MOST_ADAPTERS:
        return False
    rank, width = (first := members[0][1].down).shape
    wanted = (rank, width), rank, first.dtype, first.dtype, device, device, not members[0][1].dropout
    return 0 < rank <= MOST_RANK and all(
        (down.shape, up.shape[1], down.dtype, up.dtype, down.device, up.device, not dropout) == wanted
        and up.numel()
        for _, (down, up, _, _, dropout) in members
    )


class FusedProducts:
    """One narrow tensor has a block of columns for each adapter. The `up`s' copies include the scales."""

    count = 1

    def __init__(self, members: Sequence[Member], dtype: torch.dtype) -> None:
        self._places, adapters = zip(*members, strict=True)
        downs, ups, _, scales, dropouts = zip(*adapters, strict=True)
        self._variables, self._dtype = [*downs, *ups], dtype
        self._plans = backend_module(__package__, "triton")
        scales = tuple(scale / (1 - dropout) for scale, dropout in zip(scales, dropouts, strict=True))
        self.sizes = Sizes(*downs[0].shape, tuple(up.shape[0] for up in ups), scales, downs[0].dtype)  # type: ignore[call-arg]
        self.copies: Any = None

    def narrow(self, x: Tensor, masks: Masks) -> Sequence[Tensor]:
        return (self._plans.narrow(self.sizes, self._cast(), x, masks),)

    def write(
        self,
        outputs: Sequence[Tensor],
        narrow: Sequence[Tensor],
        biases: Sequence[Any],
        *,
        adds: bool = False,
    ) -> None:
        outputs, biases = ([values[index] for index in self._places] for values in (outputs, biases))
        biases = [
            b if b is None else b.to(y).expand(1, y.shape[1]) for b, y in zip(biases, outputs, strict=True)
        ]
        self._plans.write(self.sizes, self._cast(), narrow[0], outputs, biases, adds)

    def narrow_gradients(self, grads: Sequence[Any]) -> Sequence[Tensor]:
        return (self._plans.narrow_gradient(self.sizes, self._cast(), self._filled(grads)),)

    def write_input_gradient(
        self, d_x: Tensor, d_narrow: Sequence[Tensor], masks: Masks, *, adds: bool = False
    ) -> None:
        self._plans.write_input_gradient(self.sizes, self._cast(), d_narrow[0], d_x, masks, adds)

    def gradients(
        self,
        grads: Sequence[Any],
        x: Tensor,
        narrow: Sequence[Tensor],
        d_narrow: Sequence[Tensor],
        masks: Masks,
    ) -> Sequence[Tensor]:
        return self._plans.gradients(self.sizes, self._filled(grads), x, masks, *narrow, *d_narrow)  # type: ignore[no-any-return]

    def gate(
        self, function: str, last: "FusedProducts", factors: Sequence[Tensor], narrow: Tensor, mask: Any
    ) -> Sequence[Tensor]:
        """From the gate and up without these adapters: the activation, and `last`'s narrow tensor of it."""
        sizes, copies = (self.sizes, last.sizes), (self._cast(), last._cast())
        return self._plans.gate(function, *sizes, *copies, *factors, narrow, mask)  # type: ignore[no-any-return]

    def gate_backward(
        self,
        function: str,
        last: "FusedProducts",
        wide: Sequence[Tensor],
        narrow: Sequence[Tensor],
        masks: Masks,
    ) -> tuple[Tensor, Tensor, Sequence[Tensor], Sequence[Tensor]]:
        """Up's gradient, the narrow tensor's, and these and `last`'s `gradients`.

        `wide` and `narrow` are as the plan `gate_backward` takes them.
        """
        sizes, copies = (self.sizes, last.sizes), (self._cast(), last._cast())
        d_up, d_narrow, *found = self._plans.gate_backward(function, *sizes, *copies, *wide, *narrow, masks)
        return d_up, d_narrow, found[: len(self._variables)], found[len(self._variables) :]

    def _cast(self) -> Tensor:
        if self.copies is None:
            self.copies = self._plans.cast(self.sizes, self._dtype, self._variables)
        return self.copies  # type: ignore[no-any-return]

    def _filled(self, grads: Sequence[Any]) -> list[Tensor]:
        like = next(each for each in grads if each is not None)
        pairs = zip(self._places, self.sizes.heights, strict=True)
        return [like.new_zeros(len(like), size) if grads[i] is None else grads[i] for i, size in pairs]
