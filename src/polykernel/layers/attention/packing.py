"""Moving tensors between a padded batch and one row that has only some of its positions."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..._compat.autograd import fast_apply
from ..buckets import documents_for


class Packing:
    """`kept` is `[rows, length]`, on the host. A tensor's `axis` is that of the length, after the rows'.

    With a `size`, filler makes the row that long. It is a document of its own whose outputs nobody gets, and
    repeats the first token: zeros could turn into NaN, and that would reach the weights' gradients.
    """

    def __init__(self, kept: Tensor, device: torch.device, size: int | None = None) -> None:
        self.kept, self.device, (self.rows, self.length) = kept, device, kept.shape
        positions = kept.flatten().nonzero()[:, 0]
        self.count, self.is_rounded = size or len(positions), size is not None
        self.filler = self.count - len(positions)
        self.positions = (
            torch.cat([positions, positions[:1].expand(self.filler)]) if self.filler else positions
        )
        self._index = self.positions.to(device, non_blocking=True)
        self.in_layer = False
        """Whether the code that runs now is a layer's own, on packed tensors."""
        self.has_dense_mask = False
        """Whether a layer has read its mask. That is right, but costs more than the pads would."""

    @cached_property
    def _columns(self) -> Tensor:
        return to_device(self.positions % self.length, self.device)

    @cached_property
    def cu_seqlens(self) -> Tensor:
        """Of each row, the filler, and as many empty documents as its bucket has."""
        bounds = [0, *self.kept.sum(1).cumsum(0).tolist()]
        bounds += [self.count] * (documents_for(self.rows) - self.rows)
        return to_device(torch.tensor(bounds, dtype=torch.int32, device="cpu"), self.device)

    def pack(self, x: Tensor, axis: int = 1) -> Tensor:
        if axis == 0 or x.shape[axis - 1] != self.rows:  # It is the same for all rows.
            return x.index_select(axis, self._columns)
        return gather(x.flatten(axis - 1, axis), self._index, axis - 1, self.filler).unsqueeze(axis - 1)

    def unpack(self, x: Tensor, axis: int = 1) -> Tensor:
        """With zeros at the other positions."""
        return scatter(x.squeeze(axis - 1), self._index, (self.rows, self.length), axis - 1, self.filler)

    def pack_heads(self, x: Tensor) -> Tensor:
        return self.pack(x.transpose(1, 2)).transpose(1, 2)

    def unpack_heads(self, x: Tensor) -> Tensor:
        return self.unpack(x.transpose(1, 2)).transpose(1, 2)

    @contextmanager
    def running(self, *, in_layer: bool) -> Iterator[None]:
        before, self.in_layer = self.in_layer, in_layer
        try:
            yield
        finally:
            self.in_layer = before


def to_device(host: Tensor, device: torch.device) -> Tensor:
    """Without a wait, and fit to be saved for backward in whichever mode it is first asked for."""
    with torch.inference_mode(False):
        return host.to(device, non_blocking=host.is_cpu, copy=host.is_inference())


def gather(x: Tensor, index: Tensor, axis: int = 0, filler: int = 0) -> Tensor:
    """`index` repeats only in its last `filler` places, which get no gradient. So backward is a copy."""
    if x.requires_grad and torch.is_grad_enabled():
        return _apply_move(x, index, None, axis, filler)  # type: ignore[no-any-return]
    return x.index_select(axis, index)


def scatter(x: Tensor, index: Tensor, sizes: tuple[int, ...], axis: int = 0, filler: int = 0) -> Tensor:
    """The reverse of `gather`, into zeros that have `sizes` in place of the axis."""
    if x.requires_grad and torch.is_grad_enabled():
        return _apply_move(x, index, sizes, axis, filler)  # type: ignore[no-any-return]
    if filler:
        index, x = index[:-filler], x.narrow(axis, 0, len(index) - filler)
    whole = x.new_zeros(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])
    whole.flatten(axis, axis + len(sizes) - 1).index_copy_(axis, index, x)
    return whole


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, index: Tensor, sizes: tuple[int, ...] | None, axis: int, filler: int
    ) -> Tensor:
        ctx.move = index, sizes, axis, filler, x.shape[axis]
        return gather(x, index, axis) if sizes is None else scatter(x, index, sizes, axis, filler)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        index, sizes, axis, filler, size = ctx.move
        if sizes is None:
            return scatter(grad, index, (size,), axis, filler), None, None, None, None
        flat = grad.reshape(*grad.shape[:axis], -1, *grad.shape[axis + len(sizes) :])
        d_x = gather(flat, index, axis, filler)
        if filler:
            d_x.narrow(axis, size - filler, filler).zero_()
        return d_x, None, None, None, None


_apply_move = fast_apply(_Move)
