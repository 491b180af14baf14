"""A packed call of a decoder that does not show its positions to the function for recurrent masks."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from ..calls import replayed
from .documents import CURRENT, KEYWORD, Announced
from .masks import Decoder, bounds_of, if_packed
from .sharding import if_separable
from .survey import STATES


def naming_documents(forward: Callable[..., Any]) -> Callable[..., Any]:
    """For a decoder whose attention goes by `cu_seq_lens_q` alone, which serves a single row."""
    arguments = _arguments_of(forward)

    def decoder(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and kwargs.get("cu_seq_lens_q") is None:
            given = arguments(args, kwargs)
            if given.get("use_cache") is None:
                given["use_cache"] = getattr(self.config, "use_cache", True)
            bounds = _bounds(self, given, Decoder(False, False, has_attention=False))
            if bounds is not None and len(_tokens(given)) == 1:
                longest = int(bounds.diff().max())
                kwargs |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds)
                kwargs |= dict.fromkeys(("max_length_q", "max_length_k"), longest)
        return forward(self, *args, **kwargs)

    return decoder


def announcing(forward: Callable[..., Any], decoder: Decoder) -> Callable[..., Any]:
    """For a model that may hand no keywords to its decoder or its layers."""
    arguments = _arguments_of(forward)

    def model(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return forward(self, *args, **kwargs)
        given = arguments(args, kwargs) | {"use_cache": None}  # Only the layers know if it makes a cache.
        before, inner = CURRENT.of_model, getattr(self, "base_model", self)
        if (bounds := _bounds(self, given, decoder)) is not None:
            CURRENT.of_model = Announced(bounds, _tokens(given).shape[:2], inner, is_grad_enabled())
        elif before is not None and before.decoder is not inner:  # A hook has called another model.
            CURRENT.of_model = None
        try:
            return forward(self, *args, **kwargs)
        finally:
            CURRENT.of_model = before

    return model


def with_announced(forward: Callable[..., Any]) -> Callable[..., Any]:
    """For such a model's layer. It goes round the checkpoint, which so keeps the bounds for backward."""
    arguments = _arguments_of(forward)

    def layer(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = None
        if CURRENT.of_model is not None:
            (bounds, shape, _, had_gradients), given = CURRENT.of_model, arguments(args, kwargs)
            x = next((each for each in given.values() if isinstance(each, Tensor)), None)
            is_reentrant = had_gradients and not is_grad_enabled()  # Its recomputation could not know them.
            if x is not None and x.shape[:2] == shape and not (is_reentrant or _has_state(given)):
                found = bounds
        if (found := replayed(self, "documents", found)) is not None:
            kwargs[KEYWORD] = found
        return forward(self, *args, **kwargs)

    return layer


def _arguments_of(forward: Callable[..., Any]) -> Callable[..., dict[str, Any]]:
    parameters = inspect.signature(forward).parameters
    _, *names = (name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD)
    return lambda args, kwargs: {**dict(zip(names, args, strict=False)), **kwargs}


def _has_state(given: dict[str, Any]) -> bool:
    return any(given.get(name) is not None and given[name] is not False for name in STATES)


def _tokens(given: dict[str, Any]) -> Any:
    return given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]


def _bounds(model: Any, given: dict[str, Any], decoder: Decoder) -> Tensor | None:
    if not isinstance(tokens := _tokens(given), Tensor) or tokens.dim() < 2 or _has_state(given):
        return None
    positions = given.get("position_ids")
    roles = {
        "config": model.config,
        "embeds": tokens,
        "attention_mask": given.get("attention_mask"),
        "position_ids": positions if decoder.has_attention else if_packed(positions),
    }
    return if_separable(model, bounds_of(roles, given, {}, decoder))
