"""The forward of a mixer, which is a module that convolves or scans, on rows of several documents."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .documents import CURRENT, KEYWORD, PACKED, Documents, layers_bounds

_PACKAGES = "fla", "mamba_ssm", "causal_conv1d"  # With them, transformers has kernels for packed batches.


class Unseparated(Exception):
    """A recurrence of the mixer cannot take the documents in one call."""


def keeping_apart(forward: Callable[..., Any], kinds: frozenset[str] | None) -> Callable[..., Any]:
    """`kinds` are those of its recurrences, if all are ours."""

    def mixer(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (bounds := kwargs.pop(KEYWORD) if KEYWORD in kwargs else layers_bounds(self)) is None:
            return forward(self, *args, **kwargs)
        x = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
        is_served = kwargs.get("seq_idx") is not None and any(name in sys.modules for name in _PACKAGES)
        if x is None or x.dim() != 3 or (kinds is None and is_served):
            return forward(self, *args, **kwargs)
        CURRENT.are_unused = False
        kwargs = {name: each for name, each in kwargs.items() if name not in PACKED}
        if kinds is not None:
            try:
                result = _call(documents := Documents(bounds, x.shape[:2]), forward, (self, *args), kwargs)
                if all(kind in documents.kinds for kind in kinds):
                    return result
            except Unseparated:
                pass
        parts = []
        for part in (partial(_span, x, *ends) for ends in pairwise(bounds.tolist()) if ends[0] < ends[1]):
            parts.append(
                _call(None, forward, (self, *map(part, args)), {k: part(v) for k, v in kwargs.items()})
            )
        return torch.cat(parts, 1).view(*x.shape[:2], -1)

    return mixer


def _call(
    documents: Documents | None, forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    before = CURRENT.of_layer, CURRENT.of_mixer
    CURRENT.of_layer, CURRENT.of_mixer = None, documents
    try:
        return forward(*args, **kwargs)
    finally:
        CURRENT.of_layer, CURRENT.of_mixer = before


def _span(x: Tensor, start: int, end: int, value: Any) -> Any:
    """Of an argument that has the rows and the length of `x`."""
    is_by_token = isinstance(value, Tensor) and value.shape[:2] == x.shape[:2]
    return value.flatten(0, 1)[None, start:end] if is_by_token else value
