"""What must be the same in two steps for one program to serve both."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops._context import autocast_dtype
from ...recognize.formulas import Refusal
from ..attention.recognition import is_dynamic_cache
from ..stack.calls import CONSTANTS
from .cache import Layer, layers_of, length_of
from .recurrences import Recurrences, recurrences_of

TOKENS, POSITIONS, MASK = "input_ids", "position_ids", "attention_mask"
NOT_DYNAMIC = "its cache was not a DynamicCache"
_FOR_THE_LOOP = "tokenizer", "assistant_tokenizer"  # They reach the model too, which does not read them.


class Form(NamedTuple):
    arguments: tuple[tuple[str, object], ...]
    layers: tuple[Layer | None, ...]
    device: torch.device
    autocast: torch.dtype | None
    recurrences: Recurrences = Recurrences()


def form_of(inputs: Mapping[str, Any]) -> tuple[Form, Any]:
    """With the call's cache. Raises Refusal."""
    caches, tokens = [*filter(is_dynamic_cache, inputs.values())], inputs.get(TOKENS)
    if len(caches) != 1:
        raise Refusal(NOT_DYNAMIC)
    if type(tokens) is not Tensor or tokens.shape[1:] != (1,):
        raise Refusal("its step had more than one token in each row")
    if any(value for name, value in inputs.items() if name.startswith("output_")):
        raise Refusal("the call asked for attentions or hidden states")
    layers, recurrences = layers_of(cache := caches[0], tokens.device), recurrences_of(cache, tokens.device)
    if not (any(layers) or any(each.shape for each in recurrences.states)):
        raise Refusal("its cache was empty")
    arguments = arguments_of(inputs, cache, tokens.device, length_of(cache))
    return Form(arguments, layers, tokens.device, autocast_dtype(tokens), recurrences), cache


def arguments_of(
    inputs: Mapping[str, Any], cache: object, device: torch.device, length: int
) -> tuple[tuple[str, object], ...]:
    """Raises Refusal."""
    found: list[tuple[str, object]] = []
    for name, value in inputs.items():
        if name in _FOR_THE_LOOP:
            continue
        if type(value) is Tensor and value.device == device:
            if name == MASK and (value.shape[1:] != (length + 1,) or value.is_floating_point()):
                raise Refusal("its mask was not one integer for each token")
            found.append((name, (value.shape[:1] if name == MASK else value.shape, value.dtype)))
        elif value is cache or type(value) in CONSTANTS:
            found.append((name, type(cache) if value is cache else value))
        else:
            raise Refusal(f"its step had a {type(value).__name__} as {name}")
    return (*found,)


def name_of_cache(named: Mapping[str, Any]) -> str:
    """Among a call's inputs or outputs. Releases of transformers differ in it."""
    return next((name for name, value in named.items() if is_dynamic_cache(value)), "")


def position_limit(config: Any) -> float:
    """A table of positions may end here, and an index beyond it would spoil the process."""
    return getattr(config.get_text_config(decoder=True), "max_position_embeddings", None) or float("inf")
