"""Where a packed batch's documents start, by the keywords that transformers hands down to its layers."""

import threading
from collections.abc import Mapping
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._compat.versions import version_of
from ...ops._context import may_wait
from ...recognize.formulas import Refusal

_NUMBERS, _BOUNDS = "seq_idx", ("cu_seqlens", "cu_seq_lens_q")
_LATEST = threading.local()  # Each layer gets the same tensors, and reading them waits for the device.


def cu_seqlens_for(x: Tensor, keywords: Mapping[str, Any]) -> Tensor | None:
    """Of `x`, `[rows, tokens, ...]`, as one row. Raises Refusal."""
    name = next((name for name in (*_BOUNDS, _NUMBERS) if keywords.get(name) is not None), None)
    if name is None:
        return None
    given: Any = keywords[name]
    if is_compiling() or not isinstance(given, Tensor) or not may_wait(x):
        raise Refusal("its documents' bounds could not be read, as in a graph")
    key = name, x.shape[:2], x.device, None if given.is_inference() else version_of(given)
    source, known, bounds = getattr(_LATEST, name, (lambda: None, None, None))
    if source() is not given or known != key or given.is_inference():
        bounds = _bounds(given, x.shape[:2], are_numbers=name == _NUMBERS).to(x.device)
        setattr(_LATEST, name, (ref(given), key, bounds))
    return bounds  # type: ignore[no-any-return]


def _bounds(given: Tensor, shape: torch.Size, *, are_numbers: bool) -> Tensor:
    if are_numbers and given.shape == shape:
        starts = torch.nn.functional.pad(given.diff() != 0, (1, 0), value=True).flatten().nonzero()[:, 0]
        return torch.nn.functional.pad(starts, (0, 1), value=shape.numel())
    if not are_numbers and given.dim() == 1 and shape[0] == 1 and given[[0, -1]].tolist() == [0, shape[1]]:
        return given.clone()
    raise Refusal("its documents' bounds did not fit its tokens")
