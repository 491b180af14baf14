"""A layer that gets only the kept positions, as one row. Its callers and hooks see the padded batch."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..._compat.autograd import saved_tensors_hooks
from ..._compat.versions import version_of
from ..attention.masks import CURRENT, Batch, Mask, Meaning, meaning_of
from ..attention.packing import Packing
from ..attention.recognition import is_dynamic_cache
from ..calls import replayed
from ..recurrent import KEYWORD, batch_behind, documents
from .arguments import PASSED_ON

UNSEEN = "the layers did not get the call's mask, or got other arguments than in the proof"


class Form(NamedTuple):
    """A tensor among a layer's arguments: its name, its shape in the proof, and the axis of its tokens."""

    name: int | str
    shape: tuple[int, ...]
    axis: int | None
    is_mask: bool = False
    is_for_recurrences: bool = False

    def fits(self, name: int | str, tensor: Tensor, packing: Packing) -> bool:
        if name != self.name or self.is_mask != (type(tensor) is Mask):
            return False
        if self.is_mask or (axis := self.axis) is None:
            return self.is_mask or tensor.shape == self.shape
        shape = tuple(tensor.shape)
        if type(tensor) is not Tensor or tensor.device != packing.device or len(shape) != len(self.shape):
            return False
        before = max(axis - 1, 0)
        others = shape[:before] == self.shape[:before] and shape[axis + 1 :] == self.shape[axis + 1 :]
        return others and shape[axis] == packing.length and (not axis or shape[before] in (1, packing.rows))


Layers = Mapping[nn.Module, tuple[Form, ...]]


@dataclass(eq=False)
class Drop:
    """What the layers share in one call of their model."""

    forms: Layers
    has_dropout: bool
    is_private: bool = False  # Whether nobody could ask for a gradient between two layers.
    has_run: bool = False
    refusal: str | None = None  # Why no layer drops them after all.
    drew_dropout: bool = False
    # By id, the tensors that every layer gets, such as the rotary tables, and their packed copies.
    packed: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    # The latest layer's padded output, its state, and the packed one, which the next layer may take.
    latest: tuple[Tensor, object, Tensor] | None = None


def tensors_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[int | str, Tensor]]:
    named: Iterator[tuple[Any, Any]] = (
        (name, value) for name, value in kwargs.items() if not name.startswith(PASSED_ON)
    )
    for name, value in chain(enumerate(args), named):
        for each in value if type(value) is tuple else (value,):
            if isinstance(each, Tensor):
                yield name, each


def without_padding(forward: Callable[..., Any]) -> Callable[..., Any]:
    """It goes inside the layer's checkpoint, whose recomputation so takes the same way."""

    def unpadded(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and (found := replayed(self, "padding", _droppable(self, args, kwargs))):
            return _run_packed(forward, self, *found, args, kwargs)
        return forward(self, *args, **kwargs)

    return unpadded


def _droppable(
    layer: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Batch, Meaning | None] | None:
    values, meaning = (*args, *kwargs.values()), None
    if Mask in map(type, values):
        meaning = meaning_of(next(value for value in values if type(value) is Mask))
        batch = meaning.batch if meaning else None
    else:
        batch = next(filter(None, map(batch_behind, values)), None)
    if batch is None or batch.packing is None or batch.drop.refusal:
        return None
    forms, tensors = batch.drop.forms.get(layer, ()), [*tensors_in(args, kwargs)]
    if len(forms) == len(tensors) and all(
        form.fits(*each, batch.packing) for form, each in zip(forms, tensors, strict=True)
    ):
        return batch, meaning
    batch.drop.refusal = None if batch.drop.has_run else UNSEEN
    return None


def _run_packed(
    forward: Callable[..., Any],
    layer: nn.Module,
    batch: Batch,
    meaning: Meaning | None,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    assert batch.packing is not None
    packing, drop = batch.packing, batch.drop
    (hidden, *_), forms = drop.forms[layer], iter(drop.forms[layer])
    # A checkpoint's recomputation has only the padded input.
    chains = drop.is_private and CURRENT.batch is batch and saved_tensors_hooks(True) is None
    latest, drop.latest, drop.has_run = drop.latest if chains else None, None, True

    def pack(value: Any) -> Any:
        return tuple(map(pack_one, value)) if type(value) is tuple else pack_one(value)

    def pack_one(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return _packing_cache(value, packing) if is_dynamic_cache(value) else value
        if (form := next(forms)).is_mask or form.axis is None:
            return meaning.packed if form.is_mask and meaning else value
        if form is hidden and latest and value is latest[0] and _state_of(value) == latest[1]:
            return latest[2]
        if form is hidden or value.requires_grad:
            return packing.pack(value, form.axis)
        if id(value) not in drop.packed:
            drop.packed[id(value)] = value, packing.pack(value, form.axis)
        return drop.packed[id(value)][1]

    def unpack(value: Any) -> Any:
        is_hidden = isinstance(value, Tensor) and value.dim() == len(hidden.shape)
        is_packed = is_hidden and value.shape[hidden.axis - 1 : hidden.axis + 1] == (1, packing.count)
        if not is_packed:
            return value
        padded = packing.unpack(value, hidden.axis)
        if chains and drop.latest is None and value.is_contiguous() and not padded.is_inference():
            drop.latest = padded, _state_of(padded), value
        return padded

    values = [*map(pack, args)]
    named = {name: value if name.startswith(PASSED_ON) else pack(value) for name, value in kwargs.items()}
    if is_recurrent := any(form.is_for_recurrences for form in drop.forms[layer]):
        named[KEYWORD], documents.CURRENT.are_unused = packing.cu_seqlens, False
    with packing.running(in_layer=True), _PaddedDropout(packing, drop) if drop.has_dropout else nullcontext():
        result = forward(layer, *values, **named)
    if is_recurrent and documents.CURRENT.are_unused:
        return forward(layer, *args, **kwargs)
    return type(result)(map(unpack, result)) if type(result) in (tuple, list) else unpack(result)


def _state_of(x: Tensor) -> object:
    """A reentrant checkpoint gives its layer's output a graph afterwards, which the packed one lacks."""
    return version_of(x), x.requires_grad, x.grad_fn


def _packing_cache(cache: Any, packing: Packing) -> Any:
    """It shares its layers with `cache`, and stores keys and values as the padded batch has them."""
    stand_in = copy.copy(cache)
    stand_in.update = partial(_update, cache, packing)
    return stand_in


def _update(cache: Any, packing: Packing, keys: Tensor, values: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    with packing.running(in_layer=False):
        cache.update(packing.unpack_heads(keys), packing.unpack_heads(values), *args, **kwargs)
    return keys, values


class _PaddedDropout(TorchFunctionMode):
    """Dropout on the padded batch, so that a seed drops the same elements as in the model's own code."""

    def __init__(self, packing: Packing, drop: Drop) -> None:
        super().__init__()
        self._packing, self._drop, self._graph = packing, drop, _graph_state()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, packing = kwargs or {}, self._packing
        # A checkpoint inside the layer would be recomputed without this mode.
        if func is not functional.dropout or not packing.in_layer or _graph_state() != self._graph:
            return func(*args, **kwargs)
        x = args[0]
        is_row = x.shape[:2] == (1, packing.count)
        if not (kwargs["training"] and kwargs["p"] and (is_row or x.shape[:1] == (packing.count,))):
            return func(*args, **kwargs)
        self._drop.drew_dropout = True
        with packing.running(in_layer=False):
            result = packing.pack(func(packing.unpack(x if is_row else x[None]), kwargs["p"]))
        result = result if is_row else result[0]
        return x.copy_(result) if kwargs["inplace"] else result


def _graph_state() -> object:
    return torch.is_grad_enabled(), saved_tensors_hooks(True)
