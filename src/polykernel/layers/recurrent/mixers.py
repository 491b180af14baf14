"""The forward of a mixer, which is a module that convolves or scans, on rows of several documents."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from .documents import CURRENT, KEYWORD, PACKED, Documents, has_tokens, layers_bounds
from .sharding import GATHERS, gathers_inside

_PACKAGES = "fla", "mamba_ssm", "causal_conv1d"  # With them, transformers has kernels for packed batches.
_OUT_OF_STEP = (
    "a recurrence of {} fell back (see polykernel.report), so it would have to run again for each document, "
    f"and the ranks would hang: {GATHERS}. Call polykernel.restore on the model"
)


class Unseparated(Exception):
    """A recurrence of the mixer cannot take the documents in one call."""


def keeping_apart(
    forward: Callable[..., Any], kinds: frozenset[str] | None, is_named: bool
) -> Callable[..., Any]:
    """`kinds` are those of its recurrences, if all are ours. One that `is_named` is not written out."""

    def mixer(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (bounds := kwargs.pop(KEYWORD) if KEYWORD in kwargs else layers_bounds(self)) is None:
            return forward(self, *args, **kwargs)
        x = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
        is_served = kwargs.get("seq_idx") is not None and any(name in sys.modules for name in _PACKAGES)
        if x is None or x.dim() != 3 or (kinds is None and is_named and is_served):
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
            if gathers_inside(self):
                raise RuntimeError(_OUT_OF_STEP.format(type(self).__name__))
        return _one_by_one(forward, (self, *args), kwargs, x, bounds.tolist())

    return mixer


def _one_by_one(
    forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], x: Tensor, bounds: list[int]
) -> Any:
    """A mixer that does not take and give the batch's tokens runs as it is."""
    if bounds[-1] == x.shape[0] * x.shape[1]:
        spans = [(start, end) for start, end in pairwise(bounds) if start < end]
        parts = [
            _call(None, forward, [*map(part, args)], {name: part(each) for name, each in kwargs.items()})
            for part in (partial(_span, x, *span) for span in spans)
        ]
        lengths = [end - start for start, end in spans]
        if _is_by_token(lengths, [each[0] if type(each) is tuple else each for each in parts]):
            return _joined(x, lengths, parts)
    return _call(None, forward, args, kwargs)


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
    """Of an argument that has the length of `x`, and its rows or one for all."""
    if type(value) is tuple:
        return tuple(_span(x, start, end, each) for each in value)
    rows, length = x.shape[:2]
    if not isinstance(value, Tensor) or not has_tokens(value, rows, length):
        return value
    return value.expand(rows, *value.shape[1:]).flatten(0, 1)[None, start:end]


def _joined(x: Tensor, lengths: list[int], parts: Sequence[Any]) -> Any:
    """What is not by token is a final state. A row's is that of its last document."""
    if type(last := parts[-1]) is tuple:
        return tuple(_joined(x, lengths, each) for each in zip(*parts, strict=True))
    if _is_by_token(lengths, parts):
        return torch.cat([*parts], 1).reshape(*x.shape[:2], *last.shape[2:])
    finals = [each for each, end in zip(parts, accumulate(lengths), strict=True) if end % x.shape[1] == 0]
    is_by_row = isinstance(last, Tensor) and all(each.shape == (1, *last.shape[1:]) for each in finals)
    return torch.cat(finals) if is_by_row else last


def _is_by_token(lengths: list[int], parts: Sequence[Any]) -> bool:
    return all(isinstance(x, Tensor) and x.shape[:2] == (1, n) for x, n in zip(parts, lengths, strict=True))
