"""The forward of a mixer, which is a module that convolves or scans, on a row of several documents."""

import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .documents import (
    CURRENT,
    KEYWORD,
    PACKED,
    Documents,
    given_bounds,
    hidden_states_in,
    is_packed,
    layers_bounds,
)

_PACKAGES = "fla", "mamba_ssm", "causal_conv1d"  # With them, transformers has kernels for packed batches.


class Unseparated(Exception):
    """A recurrence of the mixer cannot take the documents in one call."""


def keeping_apart(forward: Callable[..., Any], kinds: frozenset[str] | None) -> Callable[..., Any]:
    """`kinds` are those of its recurrences, if all are ours."""

    def mixer(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        bounds = kwargs.pop(KEYWORD) if KEYWORD in kwargs else layers_bounds(self)
        if bounds is None and not is_packed(kwargs):
            return forward(self, *args, **kwargs)
        if (x := hidden_states_in(args, kwargs)) is None:
            return forward(self, *args, **kwargs)
        bounds = given_bounds(x, kwargs) if bounds is None else bounds
        # A cache would carry one document's state to the next.
        may_split = not any(hasattr(each, "get_seq_length") for each in (*args, *kwargs.values()))
        is_served = kwargs.get("seq_idx") is not None and any(name in sys.modules for name in _PACKAGES)
        if bounds is None or (kinds is None and (is_served or not may_split)):
            return forward(self, *args, **kwargs)
        CURRENT.are_unused = False
        if kinds is not None:
            documents = Documents(bounds, x.shape[0] * x.shape[1], may_split=may_split)
            try:
                result = _with(documents, _on_tokens, forward, self, x, slice(None), args, kwargs)
                if not may_split or all(kind in documents.kinds for kind in kinds):
                    return result if x.shape[0] == 1 else result.reshape(*x.shape[:2], -1)
            except Unseparated:
                pass
        kwargs = {name: each for name, each in kwargs.items() if name not in PACKED}
        spans = (slice(start, end) for start, end in pairwise(bounds.tolist()) if start < end)
        parts = [_with(None, _on_tokens, forward, self, x, span, args, kwargs) for span in spans]
        return torch.cat(parts, 1).reshape(*x.shape[:2], -1)

    return mixer


def _with(documents: Documents | None, function: Callable[..., Any], *args: Any) -> Any:
    before = CURRENT.of_layer, CURRENT.of_mixer
    CURRENT.of_layer, CURRENT.of_mixer = None, documents
    try:
        return function(*args)
    finally:
        CURRENT.of_layer, CURRENT.of_mixer = before


def _on_tokens(
    forward: Callable[..., Any],
    mixer: Any,
    x: Tensor,
    span: slice,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """Each argument that has the rows and the length of `x` becomes a span of one row."""

    def part(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.shape[:2] != x.shape[:2]:
            return value
        row = value if x.shape[0] == 1 else value.flatten(0, 1)[None]
        return row if span.stop is None else row[:, span]

    return forward(mixer, *map(part, args), **{name: part(each) for name, each in kwargs.items()})
