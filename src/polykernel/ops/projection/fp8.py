"""A `Group` some of whose layers multiply in FP8. No cast outlives its GEMMs.

Not even a weight's scales do: a fused optimizer or `.data` can change it before backward, and leave no trace.
A scaled GEMM cannot add to its result, so here the adapters' products come last.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from .. import fp8
from .._gemm import addmm_, mm_into
from ..activation.gating import Gating
from ..lora import Masks
from .core import Group, Linear

LEAST_ROWS = 2048  # With fewer, casting the weights takes as long as the GEMMs gain.


class Fp8Group(Group):
    def __init__(self, layers: Sequence[Linear], device: torch.device, chosen: Sequence[bool]) -> None:
        super().__init__(layers, torch.bfloat16, device)
        self._chosen = chosen
        self._cast: tuple[Any, Any] | None = None  # A gradient, and the casts that its second use will take.

    def release(self) -> None:
        super().release()
        self._cast = None

    def write(self, outputs: Sequence[Tensor], x: Tensor, narrow: Sequence[Tensor]) -> None:
        if x.shape[0] < LEAST_ROWS:
            return super().write(outputs, x, narrow)
        rows, *weights = fp8.for_forward(x, self._matrices(self._chosen))
        for output, layer, is_chosen in zip(outputs, self.layers, self._chosen, strict=True):
            if is_chosen:
                fp8.product(rows, weights.pop(0), self._bias(layer), output, is_fast=True)
            else:
                mm_into(output, x, self._dense(layer.weight).t(), self._bias(layer))
        if narrow:
            self.products.write(outputs, narrow, [None] * len(outputs), adds=True)
        return None

    def write_gated(self, output: Tensor, gating: Gating, factors: list[Tensor]) -> bool:
        if self.members or output.shape[0] < LEAST_ROWS:  # Adapters read the activation itself.
            return False
        rows, weight = fp8.for_gated(gating, factors, *self._matrices(self._chosen))
        factors.clear()
        fp8.product(rows, weight, self._bias(self.layers[0]), output, is_fast=True)
        return True

    def write_input_gradient(
        self, d_x: Tensor, grads: Sequence[Any], d_narrow: Sequence[Tensor], masks: Masks
    ) -> None:
        if not any(used := self._used(grads)):
            return super().write_input_gradient(d_x, grads, d_narrow, masks)
        weights, rows, *_ = self._operands(self._matrices(used), grads, used, self.trains_weights)
        fp8.product(rows, weights, out=d_x)
        for grad, layer, is_used in zip(grads, self.layers, used, strict=True):
            if grad is not None and not is_used:
                addmm_(d_x, grad, self._dense(layer.weight))
        if d_narrow:
            self.products.write_input_gradient(d_x, d_narrow, masks, adds=True)
        return None

    def with_other_gradients(
        self, factors: Sequence[Tensor], grads: Sequence[Any], x: Any, needs: Sequence[bool]
    ) -> list[Any]:
        used, others = self._used(grads), [*needs]
        places = [*compress(range(0, 2 * len(used), 2), used)]
        if not any(wanted := [*map(needs.__getitem__, places)]):
            return super().with_other_gradients(factors, grads, x, needs)
        for place in places:
            others[place] = False
        found = super().with_other_gradients(factors, grads, x, others)
        inputs, _, columns = self._operands((x,), grads, used, True)
        heights = [grad.shape[1] for grad in compress(grads, used)]
        if all(wanted):  # One GEMM.
            whole = fp8.product(columns, inputs)
            parts: Sequence[Any] = whole.split_with_sizes(heights) if heights[1:] else (whole,)
        else:
            pairs = zip(*(each.split_with_sizes(heights) for each in columns), strict=True)
            parts = [fp8.product(x, inputs) if want else None for x, want in zip(pairs, wanted, strict=True)]
        for place, part in zip(places, parts, strict=True):
            found[place] = part
        return found

    def _used(self, grads: Sequence[Any]) -> list[bool]:
        """Whether each layer's gradient goes through FP8."""
        pairs = zip(grads, self._chosen, strict=True)
        return [is_chosen and grad is not None and grad.shape[0] >= LEAST_ROWS for grad, is_chosen in pairs]

    def _operands(
        self, right: Sequence[Tensor], grads: Sequence[Any], used: Sequence[bool], with_transpose: bool
    ) -> list[fp8.Quantized]:
        """One pass over the gradients serves the input's gradient and the weights', in either order."""
        (kept, self._cast), left = (self._cast, None), [*compress(grads, used)]
        if kept is not None and kept[0]() is left[0]:
            return [*fp8.for_backward(right, (), False), *kept[1]]
        found = fp8.for_backward(right, left, with_transpose)
        self._cast = (ref(left[0]), found[1:]) if with_transpose else None
        return found

    def _matrices(self, taken: Sequence[bool]) -> list[Tensor]:
        layers = compress(self.layers, taken)
        return [each if isinstance(each, Tensor) else each.to(self.dtype) for each, _, _ in layers]
