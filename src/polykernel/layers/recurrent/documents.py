"""How a batch's documents reach the recurrences: by a keyword, or from their layer by the thread.

A keyword survives a checkpoint and is an input of a CUDA graph, but not every layer hands it on.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled

from ...recognize.formulas import Refusal
from ..calls import replayed

KEYWORD = "polykernel_cu_seqlens"  # Over all the rows, one after another.
PACKED = "cu_seqlens", "cu_seq_lens_q", "seq_idx"  # transformers' own keywords.


class Documents:
    """Those of one call of a mixer, whose input has this `shape` in rows and tokens."""

    def __init__(self, cu_seqlens: Tensor, shape: tuple[int, ...]) -> None:
        self.cu_seqlens, self.shape = cu_seqlens, shape
        self.kinds: set[str] = set()  # Of the recurrences that have kept them apart.


class Announced(NamedTuple):
    """Those of one call of a model, whose batch has this `shape`."""

    cu_seqlens: Tensor
    shape: tuple[int, ...]
    decoder: object
    has_gradients: bool


class _Current(threading.local):
    def __init__(self) -> None:
        self.of_model: Announced | None = None
        self.of_layer: Tensor | None = None
        self.has_gradients = False  # In that layer.
        self.are_unused = False  # The latest layer's, as when its mixer has been patched.
        self.of_mixer: Documents | None = None


CURRENT = _Current()


def with_documents(forward: Callable[..., Any], hands_on: bool = True) -> Callable[..., Any]:
    """For a layer that has a mixer inside."""

    def layer(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if KEYWORD not in kwargs:
            return forward(self, *args, **kwargs)
        before, CURRENT.of_layer = CURRENT.of_layer, kwargs[KEYWORD] if hands_on else kwargs.pop(KEYWORD)
        CURRENT.has_gradients, CURRENT.are_unused = is_grad_enabled(), True
        try:
            return forward(self, *args, **kwargs)
        finally:
            CURRENT.of_layer = before

    return layer


def layers_bounds(mixer: object) -> Tensor | None:
    """In a reentrant checkpoint inside the layer, the recomputation could not know them."""
    is_reentrant = CURRENT.has_gradients and not is_grad_enabled()
    return replayed(mixer, "documents", None if is_reentrant else CURRENT.of_layer)


def has_tokens(x: Tensor, rows: int, length: int) -> bool:
    """Of all rows, or one for all. To torch.compile, `in` never finds a fixed size among dynamic ones."""
    return x.dim() > 1 and x.shape[1] == length and (x.shape[0] == rows or x.shape[0] == 1)


def is_packed(keywords: Mapping[str, Any]) -> bool:
    return any(keywords.get(name) is not None for name in PACKED)


def in_documents(keywords: Mapping[str, Any], *tensors: Tensor) -> tuple[Any, ...]:
    """Any `cu_seqlens`, and then the tensors, `[rows, tokens, ...]`, as one row for those. Raises Refusal."""
    if (documents := CURRENT.of_mixer) is None and not is_packed(keywords):
        return None, *tensors
    if documents is None or tensors[0].shape[:2] != documents.shape:
        raise Refusal("its batch was packed, but its attention would not keep the documents apart")
    return documents.cu_seqlens, *(x if x.shape[0] == 1 else x.flatten(0, 1)[None] for x in tensors)


def in_rows(result: Tensor, like: Tensor) -> Tensor:
    return result if result.shape[0] == like.shape[0] else result.view(*like.shape[:2], *result.shape[2:])
