"""A layer's arguments, as tensors and all else."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops._context import autocast_dtype
from ...ops._plans import tensors_in
from ...ops.attention.documents import Visibility
from ...recognize.formulas import Refusal
from ..attention import layout as masks
from ..attention.masks import Mask, Meaning, meaning_of

CONSTANTS = {bool, int, float, str, type(None)}
_FOR_THE_LOSS = "num_items_in_batch", "shift_labels"  # transformers passes them through its layers unread.


class Layout(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


class Documents(NamedTuple):
    """The mask of a row without pads. Its one tensor is `cu_seqlens`."""

    bounds: Layout
    shape: tuple[int, ...]
    sees: Visibility
    dtype: torch.dtype


class Form(NamedTuple):
    """What must be the same for a graph to serve a call. Each tensor is a `Layout`."""

    values: tuple[Any, ...]
    names: tuple[str, ...]  # Of the last values.
    autocast: torch.dtype | None
    is_checkpointed: bool

    @property
    def device(self) -> torch.device:
        return next(layouts_in(self.values)).device

    @property
    def outline(self) -> object:
        """All but the sizes."""
        return _without_sizes(self.values), *self[1:]

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values = filled(self.values, iter(tensors))
        count = len(values) - len(self.names)
        return values[:count], dict(zip(self.names, values[count:], strict=True))


def form_of(
    args: Sequence[Any], kwargs: Mapping[str, Any], is_checkpointed: bool
) -> tuple[Form, list[Tensor]]:
    """Raises Refusal for a cache, the mask of a batch that keeps its pads, or any other object."""
    kwargs = _for_layers(kwargs)
    values = emptied((*args, *kwargs.values()), tensors := list[Tensor]())
    if not tensors or not tensors[0].is_floating_point():
        raise Refusal("its first tensor is no hidden state")
    if any(each.is_floating_point() and each.is_inference() for each in tensors):
        raise Refusal("a tensor was made under inference_mode, and cannot be saved")
    if any(each.device != tensors[0].device for each in tensors):
        raise Refusal("its tensors are on several devices")
    return Form(values, (*kwargs,), autocast_dtype(tensors[0]), is_checkpointed), tensors


def emptied(value: Any, tensors: list[Tensor]) -> Any:
    """Its tensors move to `tensors`."""
    if (kind := type(value)) is Tensor and value.layout is torch.strided and not value.is_nested:
        tensors.append(value)
        return Layout(value.shape, value.dtype, value.device, value.requires_grad)
    if kind is tuple:
        return tuple([emptied(each, tensors) for each in value])
    meaning = meaning_of(value)
    if meaning and isinstance(mask := meaning.layout, masks.Layout) and mask.is_one_document_a_row:
        return Documents(emptied(_bounds(value), tensors), mask.shape, mask.sees, mask.dtype)
    if kind not in CONSTANTS:
        raise Refusal(f"a layer's call had a {kind.__name__}")
    return value


def tensors_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Of a call that had a form."""
    return [_bounds(x) if type(x) is Mask else x for x in tensors_in((*args, *_for_layers(kwargs).values()))]


def _for_layers(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name not in _FOR_THE_LOSS}


def _bounds(mask: Any) -> Tensor:
    return mask.meaning.layout.packing.cu_seqlens  # type: ignore[no-any-return]


def filled(value: Any, tensors: Iterator[Tensor]) -> Any:
    if type(value) is Layout:
        return next(tensors)
    if type(value) is Documents:
        return Mask.of(Meaning(masks.DeviceLayout(next(tensors), *value[1:])))
    return tuple([filled(each, tensors) for each in value]) if type(value) is tuple else value


def _without_sizes(value: Any) -> Any:
    if type(value) in (Layout, Documents):
        return value._replace(shape=len(value.shape))
    return tuple(map(_without_sizes, value)) if type(value) is tuple else value


def layouts_in(value: Any) -> Iterator[Layout]:
    if type(value) is Layout:
        yield value
    for each in value if type(value) in (tuple, Documents) else ():
        yield from layouts_in(each)
