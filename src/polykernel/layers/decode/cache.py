"""Keys, values and states in tensors that keep their place, and their way from a DynamicCache and back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import generation
from ...recognize.formulas import Refusal
from ..buckets import rounded
from . import recurrences

LEAST_ROOM = 256  # Tokens that a cache grows by, if it may get that many.
_PLAIN = "DynamicLayer", "LinearAttentionAndFullAttentionLayer"
_SLIDING = "DynamicSlidingWindowLayer", "LinearAttentionAndSlidingWindowAttentionLayer"
_WITHOUT_KEYS = "LinearAttentionLayer", "DummyLayer"


class Earlier(NamedTuple):
    """What a step of the model's own takes out of its cache."""

    sliding: dict[int, tuple[Tensor, Tensor]]
    recurrent: list[Tensor]

    @classmethod
    def of(cls, cache: Any, states: Sequence[recurrences.State]) -> "Earlier":
        sliding = {i: (x.keys, x.values) for i, x in enumerate(cache.layers) if type(x).__name__ in _SLIDING}
        return cls(sliding, [each.clone() for each in recurrences.tensors_of(states, cache.layers)])


class Layer(NamedTuple):
    window: int  # Or 0.
    tensors: tuple[
        tuple[int, int, int, torch.dtype], ...
    ]  # The rows, heads, dim and dtype of keys and values.

    def slots(self, capacity: int) -> int:
        return min(capacity, self.window or capacity)


def length_of(cache: Any) -> int:
    """A recurrent layer counts on the device, or in some releases not at all. Raises Refusal."""
    try:
        return int(cache.get_seq_length())
    except ValueError:
        raise Refusal("its cache does not know its length") from None


def layers_of(cache: Any, device: torch.device) -> tuple[Layer | None, ...]:
    """None for one that holds no keys. Raises Refusal."""
    if cache.offloading or generation.attributes_of(cache) != generation.attributes_of(type(cache)()):
        raise Refusal("its cache was offloaded, or held more than keys and values")
    found, length = list[Layer | None](), None
    for layer in cache.layers:
        kind, home = type(layer).__name__, type(layer).__module__
        is_known = kind in (*_PLAIN, *_SLIDING, *_WITHOUT_KEYS) and home == type(cache).__module__
        if not is_known or (kind == _WITHOUT_KEYS[0] and vars(layer).keys() != {*recurrences.attributes()}):
            raise Refusal(f"its cache had a {kind}")
        if kind in _WITHOUT_KEYS or layer.keys is None or not layer.keys.numel():
            found.append(None)
            continue
        window, states = layer.sliding_window if kind in _SLIDING else 0, (layer.keys, layer.values)
        length = length_of(cache) if length is None else length
        held = min(length, window - 1) if window else length
        is_usual = all(
            type(x) is Tensor and x.dim() == 4 and x.shape[2] == held and x.device == device for x in states
        )
        if not is_usual or layer.get_seq_length() != length or getattr(layer, "record_past", False):
            raise Refusal("its cache's layers differed in length or device")
        found.append(Layer(window, tuple((*x.shape[:2], x.shape[3], x.dtype) for x in states)))
    return (*found,)


def capacity_for(length: int, steps: int) -> int:
    """A criterion of the user's may let a call go on beyond its `steps`."""
    room = max(LEAST_ROOM, length // 2)
    return rounded(length + (min(steps, room) if steps > 0 else room))


class StaticCache:
    """The token at a position is in slot `position % slots`. Only a window's slots are ever reused."""

    def __init__(
        self, layers: Sequence[Layer | None], states: Sequence[recurrences.State], device: torch.device
    ) -> None:
        self.layers, self.states, self._device = layers, states, device
        self.rings: dict[torch.dtype, Tensor] = {}
        self.tensors: dict[int, list[Tensor]] = {}
        self.capacity = self.length = 0
        self.source: Any = None
        self._taken: list[int] = []
        self._has_states = False  # Whether its source's are out of date.

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for pair in (*self.tensors.values(), self.rings.values()) for each in pair)

    @property
    def current_states(self) -> list[Tensor]:
        return recurrences.at(self.states, self.rings, self.length)

    @property
    def states_of_source(self) -> list[Tensor]:
        return recurrences.tensors_of(self.states, self.source.layers)

    def allocate(self, index: int, capacity: int, fill: float | None) -> list[Tensor]:
        layer = self.layers[index]
        assert layer is not None
        slots, pair = layer.slots(capacity), self.tensors.get(index)
        if pair is None or pair[0].shape[2] != slots:
            shapes = (((rows, heads, slots, dim), dtype) for rows, heads, dim, dtype in layer.tensors)
            pair = [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in shapes]
        return pair if fill is None else [each.fill_(fill) for each in pair]

    def load(
        self, source: Any, length: int, capacity: int, fill: float | None, earlier: Earlier | None = None
    ) -> None:
        """Each layer's tensors leave `source` at once, unless it is a step ahead of the `earlier` ones."""
        self.source, self.length, self.capacity = source, length, capacity
        for index in (index for index, layer in enumerate(self.layers) if layer):
            theirs, pair = source.layers[index], self.allocate(index, capacity, fill)
            states = (earlier and earlier.sliding.get(index)) or (theirs.keys, theirs.values)
            for ours, held in zip(pair, states, strict=True):
                _write(ours, held[:, :, :length] if earlier is not None else held, length)
            self.tensors[index] = pair
            if earlier is None:
                self._take(index)
        self.rings = self.rings or recurrences.allocate(self.states, self._device)
        _copy_all(self.current_states, earlier.recurrent if earlier else self.states_of_source)
        if earlier is None:
            self._take_states()

    def take_over(self) -> None:
        """Once it has caught up with its source."""
        self.length += 1
        for index in self.tensors:
            self._take(index)
        self._take_states()

    def _take(self, index: int) -> None:
        layer = self.source.layers[index]
        layer.keys = layer.values = None
        self._taken.append(index)

    def _take_states(self) -> None:
        self._has_states = True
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
        if self._has_states:
            with torch.inference_mode():  # It may have been made there.
                _copy_all(self.states_of_source, self.current_states)
        for index in self._taken:
            layer, window = self.source.layers[index], self.layers[index].window  # type: ignore[union-attr]
            held = min(self.length, window - 1) if window else self.length
            layer.keys, layer.values = (_read(each, held, self.length) for each in self.tensors.pop(index))
            if window:
                layer.cumulative_length = self.length

    def leave_source(self) -> None:
        if self.source is not None:
            vars(self.source).pop("get_seq_length", None)
        self.source, self._taken, self._has_states = None, [], False


def _copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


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
