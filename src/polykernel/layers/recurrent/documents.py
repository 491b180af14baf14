"""How a row's documents reach the recurrences: by a keyword, or from their layer by the thread.

A keyword survives a checkpoint and is an input of a CUDA graph, but not every layer hands it on.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import ref

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from ..._compat.versions import version_of
from ...ops._context import may_wait
from ...recognize.formulas import Refusal
from ..calls import replayed

KEYWORD = "polykernel_cu_seqlens"  # Over all the rows, one after another.
_BOUNDS = "cu_seqlens", "cu_seq_lens_q"
PACKED = *_BOUNDS, "seq_idx"  # transformers' own keywords.


class Documents:
    """Those of one call of a mixer, whose input has been made one row of `tokens`."""

    def __init__(self, cu_seqlens: Tensor, tokens: int, *, may_split: bool) -> None:
        self.cu_seqlens, self.tokens = cu_seqlens, tokens
        self.may_split = may_split  # Whether the mixer could run again, on each document.
        self.kinds: set[str] = set()  # Of the recurrences that have kept them apart.


class _Current(threading.local):
    def __init__(self) -> None:
        self.of_layer: Tensor | None = None
        self.has_gradients = False  # In that layer.
        self.are_unused = False  # The latest layer's, as when its mixer has been patched.
        self.of_mixer: Documents | None = None
        self.checked: Any = lambda: None, None, None  # Each layer gets the same bounds, and a look waits.


CURRENT = _Current()


def with_documents(forward: Callable[..., Any]) -> Callable[..., Any]:
    """For a layer that has a mixer inside."""

    def layer(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (bounds := kwargs.get(KEYWORD)) is None and is_packed(kwargs):
            bounds = given_bounds(hidden_states_in(args, kwargs), kwargs)
        if bounds is None:
            return forward(self, *args, **kwargs)
        before, CURRENT.of_layer, CURRENT.are_unused = CURRENT.of_layer, bounds, True
        CURRENT.has_gradients = is_grad_enabled()
        try:
            return forward(self, *args, **kwargs)
        finally:
            CURRENT.of_layer = before

    return layer


def layers_bounds(mixer: object) -> Tensor | None:
    """In a reentrant checkpoint inside the layer, the recomputation could not know them."""
    is_reentrant = CURRENT.has_gradients and not is_grad_enabled()
    return replayed(mixer, "documents", None if is_reentrant else CURRENT.of_layer)


def is_packed(keywords: Mapping[str, Any]) -> bool:
    return any(keywords.get(name) is not None for name in PACKED)


def hidden_states_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    x = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
    return x if x is not None and x.dim() == 3 else None


def given_bounds(x: Tensor | None, keywords: Mapping[str, Any]) -> Tensor | None:
    """Those among transformers' keywords, if they fit `x`, which is `[rows, tokens, ...]`."""
    given = next((keywords[name] for name in _BOUNDS if keywords.get(name) is not None), None)
    if (
        x is None
        or not isinstance(given, Tensor)
        or given.dim() != 1
        or given.shape[0] < 2
        or x.shape[0] != 1
    ):
        return None
    if is_compiling() or not may_wait(x):  # The operators check them on the device.
        return given
    key = None if given.is_inference() else (x.shape[:2], x.device, version_of(given))
    source, known, bounds = CURRENT.checked
    if key is None or source() is not given or known != key:
        bounds = given.to(x.device, copy=True) if given[[0, -1]].tolist() == [0, x.shape[1]] else None
        CURRENT.checked = ref(given), key, bounds
    return bounds  # type: ignore[no-any-return]


def cu_seqlens_for(x: Tensor, keywords: Mapping[str, Any]) -> Tensor | None:
    """For a recurrence over `x`, `[rows, tokens, ...]`. Raises Refusal."""
    if (documents := CURRENT.of_mixer) is None and not is_packed(keywords):
        return None
    if documents is None or x.shape[:2] != (1, documents.tokens):
        raise Refusal("its batch was packed, and it got no bounds that fit its tokens")
    return documents.cu_seqlens
