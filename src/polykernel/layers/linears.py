"""Whether linear layers' GEMMs may be made without calling the layers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, strided

from .._compat.modules import are_linears, own_parameters
from ..ops.projection import may_fuse
from ..runtime import KERNEL_DTYPES
from ..runtime.program import PLAIN_TENSORS
from .calls import is_dense


def linear_parameters(layers: Sequence[Any], x: Tensor) -> list[Any] | None:
    """Each layer's weight and bias, if calling it on a tensor like `x` would do nothing but `linear`."""
    if x.dtype not in KERNEL_DTYPES or not are_linears(layers):
        return None
    found: list[Any] = []
    for layer in layers:
        parameters: Any = own_parameters(layer)  # A parametrized one is not among these.
        weight, bias = parameters.get("weight"), parameters.get("bias", False)
        if type(weight) not in PLAIN_TENSORS or weight.layout is not strided:
            return None
        if bias is not None and type(bias) not in PLAIN_TENSORS:
            return None
        found += weight, bias
    return found


def may_inline(x: Any) -> bool:
    """Whether this is an eager call on a plain, contiguous `x`, which may skip the layers' own calls."""
    return may_fuse() and type(x) is Tensor and is_dense(x) and x.dim() > 1 and x.is_contiguous()
