"""Which mask one of transformers' functions makes. Its versions differ, so this goes by its numbers."""

import sys
from collections.abc import Mapping
from functools import lru_cache
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..._compat.attention import IMPLEMENTATION
from ...ops.attention.documents import Visibility
from .layout import Layout

_MASKING = "transformers.masking_utils"
_CACHES = "transformers.cache_utils"
# It calls the others, once for each kind of layer.
FOR_ALL_LAYERS = "create_masks_for_generate"
_FUNCTIONS = {
    *("create_causal_mask", "create_sliding_window_causal_mask", FOR_ALL_LAYERS),
    *("create_bidirectional_mask", "create_bidirectional_sliding_window_mask"),
}
# Their arguments, by all the names that they have had. Any other one means another kind of mask.
ROLES = {
    **{name: name for name in ("config", "attention_mask", "position_ids", "cache_position", "layer_idx")},
    **dict.fromkeys(("inputs_embeds", "input_embeds"), "embeds"),
    **dict.fromkeys(("cache", "past_key_values"), "cache"),
}
_PROBE_WINDOW = 3


class Rule(NamedTuple):
    sees: Visibility
    separates: bool  # Whether a break in the positions starts a new document.


def is_mask_function(function: object) -> bool:
    home = getattr(function, "__globals__", {}).get("__name__", "")  # A patch may have copied the others.
    names = (getattr(function, name, None) for name in ("__module__", "__name__"))
    return next(names) == _MASKING and next(names) in _FUNCTIONS and home.startswith("transformers.")


def is_dynamic_cache(value: object) -> bool:
    return type(value) is sys.modules[_CACHES].DynamicCache


def rule_of(function: Any, kwargs: Mapping[str, Any], implementation: str) -> Rule | None:
    """For a call with these keywords, whose config has this implementation of attention."""
    config, roles = kwargs["config"], tuple((name, value is not None) for name, value in kwargs.items())
    builder = sys.modules[_MASKING].ALL_MASK_ATTENTION_FUNCTIONS[implementation]
    rule = _recognize(function, builder, implementation, getattr(config, "is_causal", True), roles)
    if rule is None or (window := rule.sees.window) is None:
        return rule
    if type(size := getattr(config, "sliding_window", None)) is not int or size < 1:
        return None
    return Rule(Visibility(rule.sees.causal, size + window - _PROBE_WINDOW), rule.separates)


def document_starts(positions: Tensor) -> Tensor:
    return functional.pad(positions.diff() != 1, (1, 0), value=True)


@lru_cache(maxsize=64)
def _recognize(
    function: Any, builder: Any, implementation: str, is_causal: Any, roles: tuple[tuple[str, bool], ...]
) -> Rule | None:
    if builder.__module__ != _MASKING:
        return None
    with torch.device("cpu"):
        real = torch.tensor([[1] * 9, [1] * 6 + [0] * 3, [0, 0, 1, 1, 0, 1, 1, 1, 1]])
        positions = torch.tensor([[*range(9)], [0, 1, 2, 3, 4, 5, 0, 0, 1], [3, 4, 7, 8, 9, 10, 11, 11, 2]])
        samples = {
            "config": SimpleNamespace(
                is_causal=is_causal, sliding_window=_PROBE_WINDOW, **{IMPLEMENTATION: implementation}
            ),
            "embeds": torch.zeros(3, 9, 1, dtype=torch.float32),
            "attention_mask": real,
            "position_ids": positions,
            "cache_position": positions[0],
            "cache": sys.modules[_CACHES].DynamicCache(),
            "layer_idx": 0,
        }
        try:
            dense = function(**{name: samples[ROLES[name]] if is_given else None for name, is_given in roles})
        except (AttributeError, TypeError, ValueError, IndexError, RuntimeError):
            return None
        has_mask = ("attention_mask", True) in roles
        real = real != 0 if has_mask else torch.ones_like(real, dtype=torch.bool)
        dtype = torch.bool if implementation == "sdpa" else torch.float32
        windows = None, _PROBE_WINDOW, _PROBE_WINDOW + 1
        for causal, window, separates in product((True, False), windows, {False, not has_mask}):
            sees, starts = Visibility(causal, window), document_starts(positions) if separates else None
            ours = Layout(real, starts, sees, dtype, real.device).dense
            if isinstance(dense, Tensor) and dense.dtype == dtype and torch.equal(dense, ours):
                return Rule(sees, separates)
    return None
