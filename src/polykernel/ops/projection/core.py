"""Linear layers on one input, whose weights may be frozen, quantised or have low-rank adapters.

An adapter's product is written first, and the base's GEMM adds to it, so no pass over an output remains.
Adapters with one scale and no dropout share the GEMMs on the input's side. All of it is outside autograd.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..._compat.versions import have_changed, version_of

Masks = Sequence[Tensor | None]
"""For each `_Stack`, the elements of the input that its dropout keeps."""

_WIDENS_IN_GEMM = torch.version.hip is None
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


class Adapter(NamedTuple):
    """It adds `scale * linear(linear(dropout(x), down), up, bias)`."""

    down: Tensor
    up: Tensor
    bias: Tensor | None
    scale: float
    dropout: float


class Linear(NamedTuple):
    weight: Tensor | Quantized
    bias: Tensor | None
    adapters: tuple[Adapter, ...] = ()


class _Stack(NamedTuple):
    """Adapters whose `down`s make one matrix."""

    scale: float
    dropout: float
    members: list[tuple[int, int, Adapter]]  # With its layer's index, and its place among the variables.
    ranks: list[int]


class Group:
    """One call of some layers, in `dtype`. A checkpoint's recomputation gets the same object."""

    def __init__(self, layers: Sequence[Linear], dtype: torch.dtype) -> None:
        self.layers, self.dtype = layers, dtype
        self.variables: list[Any] = []
        """Each layer's weight and bias, and then each adapter's three tensors."""
        self._weights: list[Tensor] = []
        self._stacks: list[_Stack] = []
        self._copies: list[tuple[Tensor, list[Tensor]]] | None = None
        self._narrow: list[Tensor] | None = None
        for weight, bias, _ in layers:
            self.variables += weight if (is_dense := isinstance(weight, Tensor)) else None, bias
            self._weights += (weight,) if is_dense else weight.tensors  # type: ignore[arg-type, union-attr]
        for index, layer in enumerate(layers):
            for adapter in layer.adapters:
                down, up, bias, scale, dropout = adapter
                if dropout or not self._stacks or self._stacks[-1][:2] != (scale, 0.0):
                    self._stacks.append(_Stack(scale / (1 - dropout), dropout, [], []))
                self._stacks[-1].members.append((index, len(self.variables), adapter))
                self._stacks[-1].ranks.append(down.shape[0])
                self.variables += down, up, bias
        self.has_dropout = any(stack.dropout for stack in self._stacks)
        self._versions: list[object] = []

    @property
    def stack_count(self) -> int:
        return len(self._stacks)

    @property
    def is_dense(self) -> bool:
        return all(isinstance(layer.weight, Tensor) for layer in self.layers)

    @property
    def reads_input(self) -> bool:
        """Whether backward does."""
        return bool(self._stacks) or any(each is not None and each.requires_grad for each in self.variables)

    def note_versions(self) -> None:
        """The weights are held and not saved, since a checkpoint's hooks would take longer than the GEMMs."""
        if not self._versions and not self._weights[0].is_inference():
            self._weights += (each for *_, adapter in self._members() for each in adapter[:2])
            self._versions = [*map(version_of, self._weights)]

    def check_versions(self) -> None:
        if self._versions and have_changed(self._weights, self._versions):
            for tensor, version in zip(self._weights, self._versions, strict=True):
                if version_of(tensor) != version and not self._has_copy(tensor):
                    raise RuntimeError(_CHANGED)

    def release(self) -> None:
        self._copies = self._narrow = None

    def draw(self, rows: int, like: Tensor) -> Masks:
        if not self.has_dropout:
            return [None] * len(self._stacks)
        shape = rows, self.layers[0].weight.shape[1]
        return [dropout_mask(like, shape, stack.dropout) if stack.dropout else None for stack in self._stacks]

    def zeros(self, shape: Sequence[int]) -> Tensor:
        return self._weights[0].new_zeros(shape, dtype=self.dtype)

    def empty_outputs(self, shape: Sequence[int], like: Tensor) -> list[Tensor]:
        return [like.new_empty((*shape, layer.weight.shape[0])) for layer in self.layers]

    def narrow(self, x: Tensor, masks: Masks, *, is_tile: bool = False) -> list[Tensor]:
        """Each stack's scaled product with the rows of `x`. Small ones are kept, and not recomputed."""
        if self._narrow is not None:
            return self._narrow
        found = [
            x.new_empty((x.shape[0], down.shape[0])).addmm_(
                _kept(x, mask), down.t(), beta=0, alpha=stack.scale
            )
            for stack, (down, _), mask in zip(self._stacks, self._cast(), masks, strict=True)
        ]
        if not is_tile and sum(each.shape[1] for each in found) <= _KEPT_SHARE * x.shape[1]:
            self._narrow = found
        return found

    def write(self, outputs: Sequence[Tensor], x: Tensor, narrow: Sequence[Tensor]) -> None:
        """Of matrices."""
        products: list[list[tuple[Tensor, Tensor]]] = [[] for _ in outputs]
        for stack, (_, ups), whole in zip(self._stacks, self._cast(), narrow, strict=True):
            for (index, _, _), up, part in zip(stack.members, ups, _split(whole, stack, 1), strict=True):
                products[index].append((part, up.t()))
        for output, layer, pairs in zip(outputs, self.layers, products, strict=True):
            pairs.append((x, self._dense(layer.weight).t()))
            _sum_into(output, pairs, self._bias(layer))
            pairs.clear()  # An unpacked weight's memory serves the next.

    def narrow_gradients(self, grads: Sequence[Any]) -> list[Tensor]:
        """Those of `narrow`, times the scale."""
        like, found = next(grad for grad in grads if grad is not None), []
        for stack, (down, ups) in zip(self._stacks, self._cast(), strict=True):
            found.append(whole := like.new_empty((like.shape[0], down.shape[0])))
            for (index, _, _), up, part in zip(stack.members, ups, _split(whole, stack, 1), strict=True):
                if grads[index] is None:
                    part.zero_()
                else:
                    part.addmm_(grads[index], up, beta=0, alpha=stack.scale)
        return found

    def write_input_gradient(
        self, d_x: Tensor, grads: Sequence[Any], d_narrow: Sequence[Tensor], masks: Masks
    ) -> None:
        terms = [*zip(d_narrow, self._cast(), masks, strict=True)]
        pairs = [(d, down) for d, (down, _), mask in terms if mask is None]
        _sum_into(d_x, self._with_weights(pairs, grads), None)
        for d, (down, _), mask in terms if self.has_dropout else ():
            if mask is not None:
                d_x += _kept(torch.mm(d, down, out=torch.empty_like(d_x)), mask)

    def variable_gradients(
        self,
        grads: Sequence[Any],
        x: Any,
        narrow: Sequence[Tensor],
        d_narrow: Sequence[Tensor],
        masks: Masks,
        needs: Sequence[bool],
    ) -> list[Any]:
        found: list[Any] = [None] * len(self.variables)
        for index, grad in enumerate(grads):
            if grad is not None and needs[place := 2 * index]:
                found[place] = _product(grad.t(), x, self.variables[place].dtype)
            if grad is not None and needs[place := 2 * index + 1]:
                found[place] = grad.sum(0)
        for stack, whole, d, mask in zip(self._stacks, narrow, d_narrow, masks, strict=True):
            d_downs: Sequence[Tensor] = ()
            parts = zip(stack.members, _split(whole, stack, 1), strict=True)
            for number, ((index, place, adapter), part) in enumerate(parts):
                if (grad := grads[index]) is None:
                    continue
                if needs[place]:
                    dtype = adapter.down.dtype
                    d_downs = d_downs or _split(_product(d.t(), _kept(x, mask), dtype), stack, 0)
                    found[place] = d_downs[number]
                if needs[place + 1]:
                    found[place + 1] = _product(grad.t(), part, adapter.up.dtype)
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
        for stack, mask in zip(self._stacks, masks, strict=True):
            kept = x if mask is None else x * mask.view(x.shape) / (1 - stack.dropout)
            for index, place, adapter in stack.members:
                down, up, bias = cast[place : place + 3]
                outputs[index] = outputs[index] + linear(linear(kept, down), up, bias) * adapter.scale
        return outputs

    def _members(self) -> Iterator[tuple[int, int, Adapter]]:
        return (member for stack in self._stacks for member in stack.members)

    def _has_copy(self, tensor: Tensor) -> bool:
        is_adapter = any(tensor is each for *_, adapter in self._members() for each in adapter[:2])
        return is_adapter and self._copies is not None and tensor.dtype != self.dtype

    def _cast(self) -> list[tuple[Tensor, list[Tensor]]]:
        """Each stack's `down` and `up`s, made once for forward, recomputation and backward."""
        if self._copies is None:
            self._copies = []
            for stack in self._stacks:
                downs = [adapter.down for _, _, adapter in stack.members]
                ups = [self._dense(adapter.up) for _, _, adapter in stack.members]
                self._copies.append((self._dense(torch.cat(downs) if downs[1:] else downs[0]), ups))
        return self._copies

    def _dense(self, weight: Any) -> Tensor:
        is_ready = isinstance(weight, Tensor) and weight.dtype is self.dtype
        return weight if is_ready else weight.to(self.dtype)  # type: ignore[no-any-return]

    def _bias(self, layer: Linear) -> Tensor | None:
        total = layer.bias
        for _, _, bias, scale, _ in layer.adapters:
            if bias is not None:
                total = bias * scale if total is None else torch.add(total, bias, alpha=scale)
        return None if total is None else self._dense(total)

    def _with_weights(
        self, pairs: Iterable[tuple[Tensor, Tensor]], grads: Sequence[Any]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        yield from pairs
        for grad, layer in zip(grads, self.layers, strict=True):
            if grad is not None:
                yield grad, self._dense(layer.weight)


def dropout_mask(like: Tensor, shape: Sequence[int], dropout: float) -> Tensor:
    return like.new_empty(shape, dtype=torch.bool).bernoulli_(1 - dropout)


def _kept(x: Tensor, mask: Tensor | None) -> Tensor:
    """A product with a mask of another dtype would not be vectorised."""
    return x if mask is None else torch.ops.aten.native_dropout_backward(x, mask, 1.0)  # type: ignore[no-any-return]


def _split(whole: Tensor, stack: _Stack, axis: int) -> Sequence[Tensor]:
    return whole.split_with_sizes(stack.ranks, axis) if stack.ranks[1:] else (whole,)


def _sum_into(total: Tensor, pairs: Iterable[tuple[Tensor, Tensor]], bias: Tensor | None) -> None:
    """With `out=` and in place, autocast leaves the GEMMs alone."""
    is_first = True
    for left, right in pairs:
        if not is_first:
            total.addmm_(left, right)
        elif bias is None:
            torch.mm(left, right, out=total)
        else:
            torch.addmm(bias, left, right, out=total)
        is_first, right = False, total  # An unpacked weight's memory serves the next.


def _product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """For a variable of that dtype. Autograd casts it where the GEMM cannot."""
    if dtype is torch.float32 and left.dtype is not dtype and left.is_cuda and _WIDENS_IN_GEMM:
        return torch.mm(left, right, out_dtype=dtype)
    return torch.mm(left, right)
