"""The products by torch's GEMMs. Adapters with one scale and no dropout share those on the input's side.

With `out=` and in place, autocast leaves the GEMMs alone.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._gemm import addmm_, mm, mm_into
from .products import Masks, Member

_WIDENS_IN_GEMM = torch.version.hip is None


class _Stack(NamedTuple):
    """Adapters whose `down`s make one matrix."""

    scale: float
    first: int  # Among all members.
    ranks: list[int]

    def split(self, whole: Tensor, axis: int) -> Sequence[Tensor]:
        return whole.split_with_sizes(self.ranks, axis) if self.ranks[1:] else (whole,)


class ReferenceProducts:
    """Each stack has a narrow tensor, which includes the scale."""

    def __init__(self, members: Sequence[Member], dtype: torch.dtype) -> None:
        self._members, self._dtype, self._stacks, shared = members, dtype, list[_Stack](), None
        self.copies: Any = None
        for place, (_, (down, _, _, scale, dropout)) in enumerate(members):
            if dropout or scale != shared:
                self._stacks.append(_Stack(scale / (1 - dropout), place, []))
            self._stacks[-1].ranks.append(down.shape[0])
            shared = None if dropout else scale
        self.count = len(self._stacks)

    def narrow(self, x: Tensor, masks: Masks) -> list[Tensor]:
        return [
            addmm_(
                x.new_empty((x.shape[0], down.shape[0])),
                _kept(x, masks[stack.first]),
                down.t(),
                beta=0,
                alpha=stack.scale,
            )
            for stack, down in zip(self._stacks, self._cast()[0], strict=True)
        ]

    def write(
        self,
        outputs: Sequence[Tensor],
        narrow: Sequence[Tensor],
        biases: Sequence[Any],
        *,
        adds: bool = False,
    ) -> None:
        latest = None
        for index, _, up, part in self._parts(narrow):
            add_product(outputs[index], part, up.t(), biases[index], is_first=not adds and index != latest)
            latest = index

    def narrow_gradients(self, grads: Sequence[Any]) -> list[Tensor]:
        if not self._members:
            return []
        like = next(grad for grad in grads if grad is not None)
        found = [like.new_empty((like.shape[0], down.shape[0])) for down in self._cast()[0]]
        for index, stack, up, part in self._parts(found):
            if grads[index] is None:
                part.zero_()
            else:
                addmm_(part, grads[index], up, beta=0, alpha=stack.scale)
        return found

    def write_input_gradient(
        self, d_x: Tensor, d_narrow: Sequence[Tensor], masks: Masks, *, adds: bool = False
    ) -> None:
        for stack, d, down in zip(self._stacks, d_narrow, self._cast()[0], strict=True):
            is_first = not (adds or stack.first)
            if (mask := masks[stack.first]) is None:
                add_product(d_x, d, down, None, is_first=is_first)
            else:
                term = _kept(mm_into(torch.empty_like(d_x), d, down), mask)
                d_x.copy_(term) if is_first else d_x.add_(term)

    def gradients(
        self,
        grads: Sequence[Any],
        x: Tensor,
        narrow: Sequence[Tensor],
        d_narrow: Sequence[Tensor],
        masks: Masks,
    ) -> list[Any]:
        dtypes, found = [adapter.up.dtype for _, adapter in self._members], list[Any]()
        for stack, d in zip(self._stacks, d_narrow, strict=True):
            found += stack.split(weight_gradient(d, _kept(x, masks[stack.first]), dtypes[stack.first]), 0)
        for (index, _, _, part), dtype in zip(self._parts(narrow), dtypes, strict=True):
            found.append(None if grads[index] is None else weight_gradient(grads[index], part, dtype))
        return found

    def _parts(self, narrow: Sequence[Tensor]) -> Iterator[tuple[int, _Stack, Tensor, Tensor]]:
        """For each adapter, its layer's index, its stack, its `up` and its columns of `narrow`."""
        ups = self._cast()[1]
        for stack, whole in zip(self._stacks, narrow, strict=True):
            for place, part in enumerate(stack.split(whole, 1), stack.first):
                yield self._members[place][0], stack, ups[place], part

    def _cast(self) -> tuple[list[Tensor], list[Tensor]]:
        """Each stack's `down`, and each adapter's `up`."""
        if self.copies is None:
            downs = [adapter.down for _, adapter in self._members]
            joined = (
                torch.cat(downs[first : first + len(ranks)]) if ranks[1:] else downs[first]
                for _, first, ranks in self._stacks
            )
            ups = [adapter.up.to(self._dtype) for _, adapter in self._members]
            self.copies = [each.to(self._dtype) for each in joined], ups
        return self.copies  # type: ignore[no-any-return]


def add_product(total: Tensor, left: Tensor, right: Tensor, bias: Tensor | None, *, is_first: bool) -> None:
    """The first overwrites `total`, and brings the bias."""
    if is_first:
        mm_into(total, left, right, bias)
    else:
        addmm_(total, left, right)


def weight_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """For a variable of that dtype. Autograd casts it where the GEMM cannot."""
    if dtype is torch.float32 and x.dtype is not dtype and x.is_cuda and _WIDENS_IN_GEMM:
        return torch.mm(grad.t(), x, out_dtype=dtype)
    return mm(grad.t(), x)


def _kept(x: Tensor, mask: Tensor | None) -> Tensor:
    """A product with a mask of another dtype would not be vectorised."""
    return x if mask is None else torch.ops.aten.native_dropout_backward(x, mask.view(torch.bool), 1.0)  # type: ignore[no-any-return]
