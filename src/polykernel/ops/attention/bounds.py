"""Reading and checking the values of `cu_seqlens`."""

from itertools import pairwise

from torch import Tensor
from torch.compiler import is_compiling

from ..._compat.modes import in_jit_trace
from ..._compat.tensors import read_values
from ...runtime.program import PLAIN_TENSORS


def read_lengths(cu_seqlens: Tensor, tokens: int) -> list[int]:
    """It waits for the device."""
    return _lengths(cu_seqlens.tolist(), tokens)


def known_lengths(cu_seqlens: Tensor, tokens: int) -> list[int] | None:
    """None if the tensor has no single set of values, or a graph would hold on to them."""
    if is_compiling() or in_jit_trace() or cu_seqlens.is_meta or type(cu_seqlens) not in PLAIN_TENSORS:
        return None
    bounds = read_values(cu_seqlens)
    return None if bounds is None else _lengths(bounds, tokens)


def _lengths(bounds: list[int], tokens: int) -> list[int]:
    if bounds[0] != 0:
        raise ValueError(f"cu_seqlens must start at 0; got {bounds[0]}")
    if bounds[-1] != tokens:
        raise ValueError(f"cu_seqlens must end at the number of tokens, {tokens}; got {bounds[-1]}")
    for start, end in pairwise(bounds):
        if end < start:
            raise ValueError(f"cu_seqlens must never decrease; got {end} after {start}")
    return [end - start for start, end in pairwise(bounds)]
