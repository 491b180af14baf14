"""`cu_seqlens` for the operators that carry a state along each document."""

from typing import Any

import torch
from torch import Tensor

from .._compat.tensors import assert_on_device
from ..runtime import backends
from ._checks import check_tensor


def checked(cu_seqlens: Tensor | None, x: Tensor) -> Tensor | None:
    """On the device of `x`, which is `[rows, tokens, ...]`. No value is read on the host."""
    if cu_seqlens is None:
        return None
    check_tensor("cu_seqlens", cu_seqlens, dtypes=(torch.int32, torch.int64))
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] < 2:
        raise ValueError(f"cu_seqlens must be [documents + 1]; got shape {tuple(cu_seqlens.shape)}")
    if x.shape[0] != 1:
        raise ValueError(f"cu_seqlens needs a batch of one row; got {x.shape[0]}")
    assert_valid(cu_seqlens, x.shape[1])
    return cu_seqlens.to(x.device)


def assert_valid(cu_seqlens: Tensor, tokens: int) -> None:
    """The host does not wait."""
    is_valid = (cu_seqlens[0] == 0) & (cu_seqlens[-1] == tokens) & (cu_seqlens[1:] >= cu_seqlens[:-1]).all()
    assert_on_device(is_valid, "cu_seqlens must start at 0, never decrease, and end at the number of tokens")


def documents_in(x: Any, cu_seqlens: Any) -> int:
    return x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1  # type: ignore[no-any-return]


def is_for_cpp(x: Tensor) -> bool:
    """The steps have no kernels there, as they take little time beside reading a layer's weights."""
    return x.is_cpu and backends.forced != "triton"


def has_64_bits(cu_seqlens: Any) -> bool:
    return cu_seqlens is not None and cu_seqlens.dtype == torch.int64


def slots_in(x: Any, cu_seqlens: Any, chunk: int) -> int:
    """As `runtime.triton_documents` numbers them."""
    rows, length = x.shape[:2]
    return rows * -(-length // chunk) if cu_seqlens is None else length // chunk + cu_seqlens.shape[0] - 1  # type: ignore[no-any-return]
