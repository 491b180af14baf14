"""Where a packed batch's documents start, by the keywords that transformers hands down to its layers."""

import threading
from collections.abc import Mapping
from typing import Any
from weakref import ref

from torch import Tensor
from torch.compiler import is_compiling

from ..._compat.versions import version_of
from ...ops._context import may_wait
from ...recognize.formulas import Refusal

_BOUNDS = "cu_seqlens", "cu_seq_lens_q"
_LATEST = threading.local()  # Each layer gets the same tensor, and reading it waits for the device.


def is_packed(keywords: Mapping[str, Any]) -> bool:
    return any(keywords.get(name) is not None for name in (*_BOUNDS, "seq_idx"))


def cu_seqlens_for(x: Tensor, keywords: Mapping[str, Any]) -> Tensor | None:
    """Of `x`, `[rows, tokens, ...]`. Raises Refusal."""
    if not is_packed(keywords):
        return None
    given = next((keywords[name] for name in _BOUNDS if keywords.get(name) is not None), None)
    if not isinstance(given, Tensor):  # Some models have other layers that need these.
        raise Refusal("its documents came without cu_seq_lens_q")
    if is_compiling() or not may_wait(x):
        raise Refusal("its documents' bounds could not be read, as in a graph")
    key = None if given.is_inference() else (x.shape[:2], x.device, version_of(given))
    source, known, bounds = getattr(_LATEST, "seen", (lambda: None, None, None))
    if key is None or source() is not given or known != key:
        if given.dim() != 1 or len(given) < 2 or len(x) != 1 or given[[0, -1]].tolist() != [0, x.shape[1]]:
            raise Refusal("its documents' bounds did not fit its tokens")
        _LATEST.seen = ref(given), key, (bounds := given.to(x.device, copy=True))
    return bounds  # type: ignore[no-any-return]
