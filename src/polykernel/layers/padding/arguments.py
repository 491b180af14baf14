"""What a call's arguments alone tell of whether it may drop its pads. None of it waits for the device."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..logits import NO_LABELS

# Tensors that the model uses before its layers or in its loss, and may hand to the layers among its keywords.
PASSED_ON = (
    *("num_items_in_batch", "shift_labels", "mm_token_type_ids", "pixel_", "image_", "video_"),
    *("second_per_grid", "input_features", "feature_"),
)
_IN_PROOF = {"input_ids", "inputs_embeds", "labels", "position_ids", "token_type_ids", "decoder_input_ids"}
_BESIDE_PROOF = (
    *PASSED_ON,
    "attention_mask",
    "decoder_attention_mask",
    "cache_position",
    "output_",
)
_CACHE = "the call asked for a cache"
NOT_PER_TOKEN = "its labels were not one for each token; pass unpad=True"


class CallForm(NamedTuple):
    """What a proof must know of a call."""

    zeroes: bool  # Whether the outputs may be zero at the masked positions, as with `unpad=True`.
    tensors: frozenset[str]
    options: frozenset[tuple[str, Any]] = frozenset()
    position_axes: tuple[int, ...] = ()  # The sizes before rows and length, for positions in images.


def is_per_token(labels: object, mask: Tensor) -> bool:
    return type(labels) is Tensor and labels.shape == mask.shape and not labels.is_floating_point()


def returns_dict(config: Any, given: Mapping[str, Any]) -> bool:
    return bool(
        getattr(config, "return_dict", True) if given.get("return_dict") is None else given["return_dict"]
    )


def usual_form(config: Any, zeroes: bool) -> CallForm | str:
    if getattr(config, "is_encoder_decoder", False):
        return (
            CallForm(True, frozenset({"input_ids", "decoder_input_ids"}))
            if zeroes
            else "its outputs have the encoder's states; pass unpad=True"
        )
    return CallForm(zeroes, frozenset({"input_ids"} if zeroes else {"input_ids", "labels"}))


def form_of(config: Any, given: Mapping[str, Any], zeroes: bool) -> CallForm | str:
    """Or the reason why its pads stay."""
    mask, labels = given["attention_mask"], given.get("labels")
    if labels is None and not zeroes:
        return NO_LABELS
    if isinstance(usual := usual_form(config, zeroes), str):
        return usual
    if type(mask) is not Tensor or mask.dim() != 2:
        return "its mask was not [rows, length]"
    has_labels = is_per_token(labels, mask) and "decoder_input_ids" not in usual.tensors
    if not has_labels and not zeroes:
        return NOT_PER_TOKEN
    if not returns_dict(config, given):
        return "its outputs had no names"
    if given.get("use_cache") and not zeroes:
        return _CACHE
    for name in ("output_attentions", "output_router_logits", *["output_hidden_states"] * (not zeroes)):
        if _is_asked(config, given, name):
            return f"the call had {name}"
    tensors, options = {"decoder_input_ids"} & usual.tensors, set()
    for name, value in given.items():
        if value is None or name.startswith(_BESIDE_PROOF) or (name == "labels" and not has_labels):
            continue
        if isinstance(value, Tensor) and name in _IN_PROOF:
            tensors.add(name)
        elif type(value) in (bool, str) or (name == "logits_to_keep" and type(value) is int and not value):
            options.add((name, value))
        else:
            return _CACHE if hasattr(value, "get_seq_length") else f"the call had {name}"
    return CallForm(zeroes, frozenset(tensors), frozenset(options), _position_axes(given))


def _is_asked(config: Any, given: Mapping[str, Any], name: str) -> bool:
    if given.get(name) is not None:
        return given[name] is not False
    return any(getattr(each, name, None) for each in (config, getattr(config, "text_config", None)))


def _position_axes(given: Mapping[str, Any]) -> tuple[int, ...]:
    if isinstance(positions := given.get("position_ids"), Tensor):
        return tuple(positions.shape[:-2])
    # From a grid of time, height and width, the model makes three positions for each token.
    return (
        (3,) if any(name.endswith("_grid_thw") and value is not None for name, value in given.items()) else ()
    )
