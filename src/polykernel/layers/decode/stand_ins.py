"""The cache and the masks that a model's step gets while it is traced. Their length is on the device."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..._compat import subclasses
from ..._compat.attention import attention_implementation
from ...ops._context import autocast_dtype
from ...ops.decode_attention import NO_ROTARY, decode_attention
from ...recognize.formulas import Refusal
from ..attention.calls import why_not_sdpa
from ..attention.masks import MAKES_MASKS, AttendingMask
from ..attention.recognition import rule_of
from ..lazy import Lazy
from .cache import StaticCache
from .forms import MASK
from .recurrences import InStep
from .sinks import sinks_of

POSITION, SLOTS = "(position)", "(slots)"
_OWN_MASK = "its mask is not a causal or sliding one from transformers' mask interface"


def call_on(
    model: Any, inputs: Mapping[str, Any], buffers: Mapping[str, Tensor], cache: StaticCache
) -> Tensor:
    """The logits."""
    stand_in, layers = copy.copy(cache.source), [_Layer(cache, i, buffers) for i in range(len(cache.layers))]
    stand_in.layers = [each.in_place_of(own) for each, own in zip(layers, cache.source.layers, strict=True)]
    recurrent = InStep(cache.states, cache.rings, buffers[POSITION], cache.source.layers, stand_in.layers)
    vars(stand_in).pop("get_seq_length", None)
    setattr(stand_in, MAKES_MASKS, partial(_mask, layers, buffers))
    names = {*vars(stand_in)}
    given = {name: stand_in if x is cache.source else buffers.get(name, x) for name, x in inputs.items()}
    logits: Tensor = model(**given).logits
    if {*vars(stand_in)} != names or any((each.token is None) != (each.pair is None) for each in layers):
        raise Refusal("its step keeps more in its cache than one token's keys and values")
    for each in layers:
        each.write()
    recurrent.write()
    return logits


def _refuse(reason: str, *_: Any, **__: Any) -> NoReturn:
    raise Refusal(reason)


class _Layer:
    """Its write is put off, since attention may make it."""

    def __init__(self, cache: StaticCache, index: int, buffers: Mapping[str, Tensor]) -> None:
        layer = cache.layers[index]
        self.pair, self.window = cache.tensors.get(index), layer.window if layer else 0
        self.position, self.slots = buffers[POSITION], buffers[SLOTS]
        self.token: tuple[Tensor, Tensor] | None = None
        self.is_written = False

    def in_place_of(self, own: Any) -> Any:
        """With no attribute that tells of the length on the host."""
        kept = {name: x for name, x in vars(own).items() if name in ("sliding_window", "dtype", "device")}
        vars(stand_in := object.__new__(type(own))).update(
            kept,
            is_initialized=self.pair is not None,
            update=self._update,
            get_seq_length=lambda: self.position[0],
            get_mask_sizes=partial(_refuse, _OWN_MASK),
        )
        return stand_in

    def _update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        pairs = zip(self.pair or (), (keys, values), strict=False)
        if (
            self.token
            or not self.pair
            or any(x.shape != (*held.shape[:2], 1, held.shape[3]) for held, x in pairs)
        ):
            raise Refusal("its step writes more than one token to its cache")
        self.token = keys, values
        return tuple(_States.of(self, which) for which in range(2))

    def write(self) -> None:
        if self.pair and self.token and not self.is_written:
            for held, new in zip(self.pair, self.token, strict=True):
                held.index_copy_(2, self._slots_of(self.position), new.to(held.dtype))
        self.is_written = True

    def positions(self) -> Tensor:
        """Of the keys that the model sees. A window's end with the new one, and may start below zero."""
        assert self.pair is not None
        slots = self.slots[: self.pair[0].shape[2]]
        return slots - slots[-1] + self.position if self.window else slots

    def states(self, which: int) -> Tensor:
        self.write()
        assert self.pair is not None
        return (
            self.pair[which].index_select(2, self._slots_of(self.positions()))
            if self.window
            else self.pair[which]
        )

    def _slots_of(self, positions: Tensor) -> Tensor:
        assert self.pair is not None
        return positions % (self.slots[self.pair[0].shape[2] - 1] + 1) if self.window else positions


class _States(Lazy):
    layer: _Layer
    which: int

    @classmethod
    def of(cls, layer: _Layer, which: int) -> "_States":
        assert layer.pair is not None
        states = cls.empty((held := layer.pair[which]).shape, held.dtype, held.device)
        states.layer, states.which = layer, which
        return states

    def make(self) -> Tensor:
        return self.layer.states(self.which)


class _Mask(AttendingMask):
    layer: _Layer
    window: int
    attention_mask: Tensor | None

    def make(self) -> Tensor:
        positions, now = self.layer.positions(), self.layer.position
        sees = (positions >= 0) & (positions <= now)
        sees = sees & (positions > now - self.window) if self.window else sees
        sees = (
            sees
            if self.attention_mask is None
            else sees & (self.attention_mask.index_select(1, positions.clamp(min=0)) != 0)
        )
        sees = sees.expand(len(self), -1)[:, None, None]
        return sees if self.dtype is torch.bool else (~sees).to(self.dtype) * torch.finfo(self.dtype).min

    def attend(self, module: nn.Module, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        (owner, q, k, v, *_), options = args, {name: x for name, x in kwargs.items() if name != MASK}
        if not _are_plain(owner, q, k, v):
            return function(*args, **kwargs)
        scale = q.shape[3] ** -0.5 if options.get("scaling") is None else float(options["scaling"])
        sinks = sinks_of(function, owner, q, v, scale, options) if self.dtype.is_floating_point else None
        if sinks is None and why_not_sdpa(function, self.dtype, options):
            return function(*args, **kwargs)
        (layer := k.layer).is_written = True
        window = min(filter(None, (self.window, layer.window)), default=0)
        tensors = *(x[:, :, 0] for x in (q, *layer.token)), *layer.pair, layer.position, self.attention_mask
        arguments: tuple[Any, ...] = (
            *tensors,
            sinks,
            window,
            scale,
            autocast_dtype(q) or q.dtype,
            NO_ROTARY,
            True,
        )
        return decode_attention(*arguments)[:, None], None


class _Unknown(Lazy):
    """Some models make a mask that none of their layers uses."""

    def make(self) -> Tensor:
        raise Refusal(_OWN_MASK)


def _are_plain(owner: object, q: Any, k: Any, v: Any) -> bool:
    """Whether the keys and values have come straight from one layer of the cache."""
    if not (type(k) is type(v) is _States and k.layer is v.layer and (k.which, v.which) == (0, 1)):
        return False
    heads = k.shape[1] * getattr(owner, "num_key_value_groups", 1)
    fits = type(q) is Tensor and q.shape == (len(k), heads, 1, k.shape[3]) and k.shape[1] == v.shape[1]
    return fits and k.made is v.made is None


def _mask(
    layers: list[_Layer],
    buffers: Mapping[str, Tensor],
    function: Any,
    kwargs: Mapping[str, Any],
    given: Mapping[Any, Any],
) -> Tensor:
    implementation, real = attention_implementation(given.get("config")) or "", given.get(MASK)
    if implementation not in ("sdpa", "eager"):
        raise Refusal("its attn_implementation is neither 'sdpa' nor 'eager'")
    with subclasses.isolated():
        rule = rule_of(function, {**kwargs, MASK: True}, implementation)  # With none, it might make none.
        is_ours = real is None or (
            MASK in buffers and real.dtype == buffers[MASK].dtype and real.is_set_to(buffers[MASK])
        )
    if rule is None or not rule.sees.causal or not is_ours or "cache_position" in given:
        return _Unknown.empty((len(given["embeds"]), 1, 1, 1), torch.bool, given["embeds"].device)
    window, embeds = rule.sees.window or 0, given["embeds"]
    # transformers sizes a mask by the first layer of its kind.
    first = next((i for i, each in enumerate(layers) if each.pair and bool(each.window) == bool(window)), 0)
    if (layer := layers[given.get("layer_idx", first)]).pair is None:
        raise Refusal(_OWN_MASK)
    dtype = torch.bool if implementation == "sdpa" else embeds.dtype
    mask = _Mask.empty((len(embeds), 1, 1, layer.pair[0].shape[2]), dtype, embeds.device)
    mask.layer, mask.window, mask.attention_mask = layer, window, real
    return mask
