"""A `Group` some of whose layers multiply in FP8. No cast outlives its GEMMs."""

from collections.abc import Sequence
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from .. import fp8
from ..lora import Masks
from ..lora.reference import add_product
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
        if len(x) < LEAST_ROWS:
            return super().write(outputs, x, narrow)
        biases, rows = [*map(self._bias, self.layers)], fp8.by_rows(x)
        if narrow:
            self.products.write(outputs, narrow, biases)
        for output, (weight, _, adapters), bias, is_chosen in zip(
            outputs, self.layers, biases, self._chosen, strict=True
        ):
            is_first = not (narrow and adapters)
            if not is_chosen:
                add_product(output, x, self._dense(weight).t(), bias, is_first=is_first)
            elif is_first:
                fp8.product(rows, self._transposed(weight), bias, output, is_fast=True)
            else:
                output.add_(fp8.product(rows, self._transposed(weight), is_fast=True))
        return None

    def write_input_gradient(
        self, d_x: Tensor, grads: Sequence[Any], d_narrow: Sequence[Tensor], masks: Masks
    ) -> None:
        if not (used := self._used(grads)):
            return super().write_input_gradient(d_x, grads, d_narrow, masks)
        weights = fp8.by_columns(*(self._unpacked(self.layers[index].weight) for index in used))
        if d_narrow:
            self.products.write_input_gradient(d_x, d_narrow, masks)
            d_x.add_(fp8.product(self._casts_of(grads, used)[0], weights))
        else:
            fp8.product(self._casts_of(grads, used)[0], weights, out=d_x)
        for index, (grad, layer) in enumerate(zip(grads, self.layers, strict=True)):
            if grad is not None and index not in used:
                d_x.addmm_(grad, self._dense(layer.weight))
        return None

    def with_other_gradients(
        self, factors: Sequence[Tensor], grads: Sequence[Any], x: Any, needs: Sequence[bool]
    ) -> list[Any]:
        used = self._used(grads)
        wanted = [2 * index for index in used if needs[2 * index]]
        others = [need and place not in wanted for place, need in enumerate(needs)]
        found = super().with_other_gradients(factors, grads, x, others)
        if wanted:
            inputs, heights = fp8.by_columns(x), [grads[index].shape[1] for index in used]
            parts = (each.split_with_sizes(heights) for each in self._casts_of(grads, used)[1])
            for index, codes, scales in zip(used, *parts, strict=True):
                if 2 * index in wanted:
                    found[2 * index] = fp8.product(fp8.Quantized(codes, scales), inputs)
        return found

    def _used(self, grads: Sequence[Any]) -> list[int]:
        """The layers whose gradients go through FP8."""
        pairs = enumerate(zip(grads, self._chosen, strict=True))
        return [
            i for i, (grad, is_chosen) in pairs if is_chosen and grad is not None and len(grad) >= LEAST_ROWS
        ]

    def _casts_of(self, grads: Sequence[Any], used: Sequence[int]) -> Any:
        """For the input's gradient, and in the same pass transposed for any weight's."""
        kept, self._cast = self._cast, None
        if kept is not None and kept[0]() is grads[used[0]]:
            return kept[1]
        trains = any(getattr(self.variables[2 * index], "requires_grad", False) for index in used)
        found = fp8.side_by_side([grads[index] for index in used], with_transpose=trains)
        self._cast = (ref(grads[used[0]]), found) if trains else None
        return found

    def _transposed(self, weight: Any) -> fp8.Quantized:
        return fp8.by_rows(self._unpacked(weight), transposed=True)

    def _unpacked(self, weight: Any) -> Tensor:
        return weight if isinstance(weight, Tensor) else weight.to(self.dtype)  # type: ignore[no-any-return]
