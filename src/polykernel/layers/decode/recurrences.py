"""The states of a cache's recurrent layers, in two slots: a step reads one and writes the other.

So, as with keys and values, a step may run twice, or be launched and never used.
"""

import sys
from collections.abc import Iterator, Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...recognize.formulas import Refusal
from ..stack.calls import CONSTANTS

_ALIGNMENT = 64  # Elements.
Place = tuple[int, str, object]  # A layer, its attribute, and the key if that is a dictionary.


class State(NamedTuple):
    place: Place
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int  # In a slot, which has all the states of its dtype.

    def within(self, slots: dict[torch.dtype, Tensor]) -> Tensor:
        return slots[self.dtype][self.offset : self.offset + prod(self.shape)].view(self.shape)


class Recurrences(NamedTuple):
    states: tuple[State, ...] = ()
    settings: tuple[tuple[Place, object], ...] = ()


def is_recurrent(layer: object) -> bool:
    return type(layer).__name__.startswith("LinearAttention")


def recurrences_of(cache: Any, device: torch.device) -> Recurrences:
    """Raises Refusal."""
    states, settings, sizes = [], [], dict[torch.dtype, int]()
    for place, value in _values_in(cache.layers):
        if place[1] == "record_past" and value:
            raise Refusal("its cache recorded its past states")
        if type(value) is Tensor and value.device == device:
            states.append(State(place, value.dtype, (*value.shape,), offset := sizes.get(value.dtype, 0)))
            sizes[value.dtype] = offset + -(-value.numel() // _ALIGNMENT) * _ALIGNMENT
        elif type(value) in CONSTANTS or isinstance(value, (torch.dtype, torch.device)):
            settings.append((place, value))
        elif any(each is not None for each in cache.layers[place[0]].conv_states.values()):
            raise Refusal("a recurrent layer's cache was on another device, or held an object")
    return Recurrences((*states,), (*settings,))


def tensors_of(states: Sequence[State], layers: Sequence[Any]) -> list[Tensor]:
    found = dict(_values_in(layers))
    return [found[each.place] for each in states]


def allocate(states: Sequence[State], device: torch.device) -> dict[torch.dtype, Tensor]:
    ends = {each.dtype: each.offset + prod(each.shape) for each in states}
    return {
        dtype: torch.zeros(2, -(-end // _ALIGNMENT) * _ALIGNMENT, dtype=dtype, device=device)
        for dtype, end in ends.items()
    }


def at(states: Sequence[State], rings: dict[torch.dtype, Tensor], length: int) -> list[Tensor]:
    """As they are after so many tokens."""
    slots = {dtype: ring[length % 2] for dtype, ring in rings.items()}
    return [each.within(slots) for each in states]


class InStep:
    """It gives the stand-ins of a cache's layers copies of their states, which the model updates in place."""

    def __init__(
        self,
        states: Sequence[State],
        rings: dict[torch.dtype, Tensor],
        position: Tensor,
        layers: Sequence[Any],
        stand_ins: Sequence[Any],
    ) -> None:
        self._rings, self._stand_ins, self._slot = rings, stand_ins, position % 2
        self._copies = {dtype: ring.index_select(0, self._slot)[0] for dtype, ring in rings.items()}
        views = {each.place: each.within(self._copies) for each in states}
        for place, value in _values_in(layers):
            (index, name, key), value = place, views.get(place, value)
            if key is None:
                vars(stand_ins[index])[name] = value
            else:
                vars(stand_ins[index]).setdefault(name, {})[key] = value
        self._before = [*_values_in(stand_ins)]

    def write(self) -> None:
        """Raises Refusal."""
        after = [(place, id(value)) for place, value in _values_in(self._stand_ins)]
        if after != [(place, id(value)) for place, value in self._before]:
            raise Refusal("its step replaces a recurrent layer's state")
        for dtype, ring in self._rings.items():
            ring.index_copy_(0, 1 - self._slot, self._copies[dtype][None])


@cache
def attributes() -> tuple[str, ...]:
    """Of a recurrent layer, which may also be an attention layer."""
    return (*vars(sys.modules["transformers.cache_utils"].LinearAttentionLayer()),)


def _values_in(layers: Sequence[Any]) -> Iterator[tuple[Place, Any]]:
    for index, layer in enumerate(layers):
        for name in attributes() if is_recurrent(layer) else ():
            value = getattr(layer, name)
            for key, each in value.items() if type(value) is dict else [(None, value)]:
                yield (index, name, key), each
