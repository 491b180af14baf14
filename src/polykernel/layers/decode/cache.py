"""Keys and values in tensors that keep their place, and their way from a DynamicCache and back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import generation
from ...recognize.formulas import Refusal
from ..buckets import rounded

LEAST_ROOM = 256  # Tokens that a cache grows by, if it may get that many.
_PLAIN, _SLIDING = "DynamicLayer", "DynamicSlidingWindowLayer"
States = dict[int, tuple[Tensor, Tensor]]


class Layer(NamedTuple):
    window: int  # Or 0.
    tensors: tuple[
        tuple[int, int, int, torch.dtype], ...
    ]  # The rows, heads, dim and dtype of keys and values.

    def slots(self, capacity: int) -> int:
        return min(capacity, self.window or capacity)


def layers_of(cache: Any, device: torch.device) -> tuple[Layer | None, ...]:
    """None for one that the model never writes to. Raises Refusal."""
    if cache.offloading or generation.attributes_of(cache) != generation.attributes_of(type(cache)()):
        raise Refusal("its cache was offloaded, or held more than keys and values")
    found = list[Layer | None]()
    for layer in cache.layers:
        if (kind := type(layer).__name__) not in (_PLAIN, _SLIDING) or type(layer).__module__ != type(
            cache
        ).__module__:
            raise Refusal(f"its cache had a {kind}")
        window, states = layer.sliding_window if kind == _SLIDING else 0, (layer.keys, layer.values)
        if layer.keys is None or not layer.keys.numel():
            found.append(None)
            continue
        length = cache.layers[0].get_seq_length()
        held = min(length, window - 1) if window else length
        is_usual = all(
            type(x) is Tensor and x.dim() == 4 and x.shape[2] == held and x.device == device for x in states
        )
        if not is_usual or layer.get_seq_length() != length or getattr(layer, "record_past", False):
            raise Refusal("its cache's layers differed in length or device")
        found.append(Layer(window, tuple((*x.shape[:2], x.shape[3], x.dtype) for x in states)))
    return (*found,)


def sliding_states(cache: Any) -> States:
    """Those that a step pushes a token out of."""
    return {
        i: (each.keys, each.values) for i, each in enumerate(cache.layers) if type(each).__name__ == _SLIDING
    }


def capacity_for(length: int, steps: int) -> int:
    """A criterion of the user's may let a call go on beyond its `steps`."""
    room = max(LEAST_ROOM, length // 2)
    return rounded(length + (min(steps, room) if steps > 0 else room))


class StaticCache:
    """The token at a position is in slot `position % slots`. Only a window's slots are ever reused."""

    def __init__(self, layers: Sequence[Layer | None], device: torch.device) -> None:
        self.layers, self._device = layers, device
        self.tensors: dict[int, list[Tensor]] = {}
        self.capacity = self.length = 0
        self.source: Any = None
        self._taken: list[int] = []

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for pair in self.tensors.values() for each in pair)

    def allocate(self, index: int, capacity: int, fill: float | None) -> list[Tensor]:
        layer = self.layers[index]
        assert layer is not None
        slots, pair = layer.slots(capacity), self.tensors.get(index)
        if pair is None or pair[0].shape[2] != slots:
            shapes = (((rows, heads, slots, dim), dtype) for rows, heads, dim, dtype in layer.tensors)
            pair = [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in shapes]
        return pair if fill is None else [each.fill_(fill) for each in pair]

    def load(
        self, source: Any, length: int, capacity: int, fill: float | None, earlier: States | None = None
    ) -> None:
        """Each layer's tensors leave `source` at once, unless it is a step ahead of the `earlier` ones."""
        self.source, self.length, self.capacity = source, length, capacity
        for index in (index for index, layer in enumerate(self.layers) if layer):
            theirs, pair = source.layers[index], self.allocate(index, capacity, fill)
            states = (earlier or {}).get(index) or (theirs.keys, theirs.values)
            for ours, held in zip(pair, states, strict=True):
                _write(ours, held[:, :, :length] if earlier is not None else held, length)
            self.tensors[index] = pair
            if earlier is None:
                self._take(index)

    def take_over(self) -> None:
        """Once it has caught up with its source."""
        self.length += 1
        for index in self.tensors:
            self._take(index)

    def _take(self, index: int) -> None:
        layer = self.source.layers[index]
        layer.keys = layer.values = None
        self._taken.append(index)
        # A model's own `prepare_inputs_for_generation` may ask.
        vars(self.source)["get_seq_length"] = lambda layer_idx=0: self.length

    def grow(self, capacity: int, fill: float | None) -> None:
        for index, old in self.tensors.items():
            if old[0].shape[2] != self.layers[index].slots(capacity):  # type: ignore[union-attr]
                for ours, held in zip(pair := self.allocate(index, capacity, fill), old, strict=True):
                    ours[:, :, : self.length] = held[:, :, : self.length]
                self.tensors[index] = pair
        self.capacity = capacity

    def give_back(self) -> None:
        """As the model's own steps would have left it."""
        for index in self._taken:
            layer, window = self.source.layers[index], self.layers[index].window  # type: ignore[union-attr]
            held = min(self.length, window - 1) if window else self.length
            layer.keys, layer.values = (_read(each, held, self.length) for each in self.tensors.pop(index))
            if window:
                layer.cumulative_length = self.length

    def leave_source(self) -> None:
        if self.source is not None:
            vars(self.source).pop("get_seq_length", None)
        self.source, self._taken = None, []


def _write(ring: Tensor, states: Tensor, end: int) -> None:
    """Of the positions just before `end`."""
    count, first = states.shape[2], (end - states.shape[2]) % ring.shape[2]
    ring[:, :, first : first + count] = states[:, :, : ring.shape[2] - first]
    if (rest := first + count - ring.shape[2]) > 0:
        ring[:, :, :rest] = states[:, :, -rest:]


def _read(ring: Tensor, count: int, end: int) -> Tensor:
    first = (end - count) % ring.shape[2]
    return torch.cat(
        (ring[:, :, first : first + count], ring[:, :, : max(first + count - ring.shape[2], 0)]), 2
    )
