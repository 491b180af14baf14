"""Linear layers on one input, whose weights may be frozen, quantised or have low-rank adapters.

An adapter's product is written first, and the base's GEMM adds to it, so no pass over an output remains.
All of it is outside autograd.
"""

from collections.abc import Sequence
from types import NoneType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..._compat.versions import have_changed, version_of
from ..activation.gating import Gating
from ..lora import Adapter, Masks, dropout_mask, products_of
from ..lora.reference import add_product, weight_gradient

_KEPT_SHARE = 1 / 32  # Of the input's width.
_CHANGED = "a weight that is needed for gradient computation has been modified by an inplace operation"


class Quantized(Protocol):
    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def tensors(self) -> Sequence[Tensor]: ...
    def to(self, dtype: torch.dtype) -> Tensor: ...


class Linear(NamedTuple):
    weight: Tensor | Quantized
    bias: Tensor | None
    adapters: tuple[Adapter, ...] = ()


class Group:
    """One call of some layers, in `dtype`. A checkpoint's recomputation gets the same object."""

    def __init__(self, layers: Sequence[Linear], dtype: torch.dtype, device: torch.device) -> None:
        self.layers, self.dtype = layers, dtype
        self.members = [(index, each) for index, layer in enumerate(layers) for each in layer.adapters]
        self.products = products_of(self.members, dtype, device)
        self.variables: list[Any] = []
        """Each layer's weight and bias, and then each adapter's three tensors."""
        self._weights: list[Tensor] = []
        self.kept_narrow: Sequence[Tensor] | None = None
        for weight, bias, _ in layers:
            self.variables += weight if (is_dense := isinstance(weight, Tensor)) else None, bias
            self._weights += (weight,) if is_dense else weight.tensors  # type: ignore[arg-type, union-attr]
        for _, adapter in self.members:
            self.variables += adapter[:3]
        self.has_dropout = bool(self.members) and any(adapter.dropout for _, adapter in self.members)
        self._versions: list[object] = []

    @property
    def is_dense(self) -> bool:
        return NoneType not in map(type, self.variables[: 2 * len(self.layers) : 2])

    @property
    def trains_weights(self) -> bool:
        for weight in self.variables[: 2 * len(self.layers) : 2]:
            if weight is not None and weight.requires_grad:
                return True
        return False

    @property
    def reads_input(self) -> bool:
        """Whether backward does."""
        return bool(self.members) or self.trains_weights

    def note_versions(self) -> None:
        """The weights are held and not saved, since a checkpoint's hooks would take longer than the GEMMs."""
        if not self._versions and not self._weights[0].is_inference():
            self._weights += (each for _, adapter in self.members for each in adapter[:2])
            self._versions = [*map(version_of, self._weights)]

    def check_versions(self) -> None:
        if self._versions and have_changed(self._weights, self._versions):
            for tensor, version in zip(self._weights, self._versions, strict=True):
                if version_of(tensor) != version and not self._has_copy(tensor):
                    raise RuntimeError(_CHANGED)

    def after_forward(self) -> None:
        """Only casts are kept. Another copy would hold whole what FSDP has sharded again."""
        if self.members and all(adapter.down.dtype is self.dtype for _, adapter in self.members):
            self.products.copies = None

    def release(self) -> None:
        self.products.copies = self.kept_narrow = None

    def draw(self, rows: int, like: Tensor) -> Masks:
        if not self.has_dropout:
            return [None] * len(self.members)
        shape = rows, self.layers[0].weight.shape[1]
        return [dropout_mask(like, shape, each.dropout) if each.dropout else None for _, each in self.members]

    def zeros(self, shape: Sequence[int]) -> Tensor:
        return self._weights[0].new_zeros(shape, dtype=self.dtype)

    def empty_outputs(self, shape: Sequence[int], like: Tensor) -> list[Tensor]:
        return [like.new_empty((*shape, layer.weight.shape[0])) for layer in self.layers]

    def narrow(self, x: Tensor, masks: Masks, *, is_tile: bool = False) -> Sequence[Tensor]:
        """The adapters' first products with the rows of `x`."""
        if not self.members:
            return ()
        if (found := self.kept_narrow) is None:
            self.keep(found := self.products.narrow(x, masks), x, is_tile=is_tile)
        return found

    def keep(self, narrow: Sequence[Tensor], x: Tensor, *, is_tile: bool) -> None:
        """Small ones are not recomputed."""
        if not is_tile and sum(each.shape[1] for each in narrow) <= _KEPT_SHARE * x.shape[1]:
            self.kept_narrow = narrow

    def write(self, outputs: Sequence[Tensor], x: Tensor, narrow: Sequence[Tensor]) -> None:
        """Of matrices. With no `narrow`, the adapters' products are left out."""
        biases = [*map(self._bias, self.layers)]
        if narrow:
            self.products.write(outputs, narrow, biases)
        for output, (weight, _, adapters), bias in zip(outputs, self.layers, biases, strict=True):
            add_product(output, x, self._dense(weight).t(), bias, is_first=not (narrow and adapters))

    def write_gated(self, output: Tensor, gating: Gating, factors: list[Tensor]) -> bool:
        """Whether it has written its one layer's output for `gating(*factors)`, without storing that."""
        return False

    def write_input_gradient(
        self, d_x: Tensor, grads: Sequence[Any], d_narrow: Sequence[Tensor], masks: Masks
    ) -> None:
        """With no `d_narrow`, the adapters' products are left out."""
        if not (is_first := not d_narrow):
            self.products.write_input_gradient(d_x, d_narrow, masks)
        for grad, layer in zip(grads, self.layers, strict=True):
            if grad is not None:
                add_product(d_x, grad, self._dense(layer.weight), None, is_first=is_first)
                is_first = False

    def variable_gradients(
        self,
        grads: Sequence[Any],
        x: Any,
        narrow: Sequence[Tensor],
        d_narrow: Sequence[Tensor],
        masks: Masks,
        needs: Sequence[bool],
    ) -> list[Any]:
        is_trained = any(needs[2 * len(self.layers) :])
        factors = self.products.gradients(grads, x, narrow, d_narrow, masks) if is_trained else ()
        return self.with_other_gradients(factors, grads, x, needs)

    def with_other_gradients(
        self, factors: Sequence[Tensor], grads: Sequence[Any], x: Any, needs: Sequence[bool]
    ) -> list[Any]:
        """Those of all variables, given those of the `products`."""
        found: list[Any] = [None] * len(self.variables)
        for index, grad in enumerate(grads):
            if grad is not None and needs[place := 2 * index]:
                found[place] = weight_gradient(grad, x, self.variables[place].dtype)
            if grad is not None and needs[place := 2 * index + 1]:
                found[place] = grad.sum(0)
        for number, (index, adapter) in enumerate(self.members):
            if (grad := grads[index]) is None:
                continue
            if needs[place := 2 * len(self.layers) + 3 * number]:
                found[place] = factors[number]
            if needs[place + 1]:
                found[place + 1] = factors[len(self.members) + number]
            if needs[place + 2]:
                found[place + 2] = grad.sum(0, dtype=torch.float32) * adapter.scale
        return found

    def reference(self, x: Tensor, masks: Masks, variables: Sequence[Any]) -> list[Tensor]:
        """The definition, which autograd can differentiate."""
        cast: list[Any] = [each if each is None else each.to(self.dtype) for each in variables]
        outputs = [
            linear(x, layer.weight.to(self.dtype) if weight is None else weight, bias)
            for layer, weight, bias in zip(self.layers, cast[::2], cast[1::2], strict=False)
        ]
        for number, ((index, adapter), mask) in enumerate(zip(self.members, masks, strict=True)):
            kept = x if mask is None else x * mask.view(x.shape) / (1 - adapter.dropout)
            down, up, bias = cast[2 * len(self.layers) + 3 * number :][:3]
            outputs[index] = outputs[index] + linear(linear(kept, down), up, bias) * adapter.scale
        return outputs

    def _has_copy(self, tensor: Tensor) -> bool:
        is_adapter = any(tensor is each for _, adapter in self.members for each in adapter[:2])
        return is_adapter and self.products.copies is not None and tensor.dtype != self.dtype

    def _dense(self, weight: Any) -> Tensor:
        is_ready = isinstance(weight, Tensor) and weight.dtype is self.dtype
        return weight if is_ready else weight.to(self.dtype)  # type: ignore[no-any-return]

    def _bias(self, layer: Linear) -> Tensor | None:
        total = layer.bias
        for _, _, bias, scale, _ in layer.adapters:
            if bias is not None:
                total = bias * scale if total is None else torch.add(total, bias, alpha=scale)
        return None if total is None else self._dense(total)
