"""Whether linear layers' GEMMs may be made without calling the layers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, is_grad_enabled, is_inference_mode_enabled, strided
from torch.compiler import is_compiling

from .._compat.modes import intercepted
from .._compat.modules import are_linears, own_parameters
from ..ops._context import autocast_dtype
from ..ops._gemm import gains
from ..ops.projection import has_kernel, may_fuse
from ..ops.projection.conditions import linear_is_torchs
from ..ops.projection.shared import project_one
from ..runtime import KERNEL_DTYPES
from ..runtime.program import PLAIN_TENSORS
from .calls import is_dense, replayed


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


def call_layer(layer: Any, x: Any) -> Any:
    """`layer(x)`, on the CPU's faster GEMMs where it has any."""
    if is_compiling() or not (type(x) is Tensor and x.is_cpu):
        return layer(x)
    if replayed(layer, "gemm", _gains(layer, x)):
        return project_one(x, layer.weight, layer.bias)
    return layer(x)


def _gains(layer: Any, x: Tensor) -> bool:
    if intercepted() or not (linear_is_torchs() and _is_plain(x) and has_kernel(x)):
        return False
    if (parameters := linear_parameters((layer,), x)) is None:
        return False
    weight, dtype = parameters[0], autocast_dtype(x) or x.dtype
    if weight.shape[1:] != x.shape[-1:] or any(
        t is not None and t.dtype not in KERNEL_DTYPES for t in parameters
    ):
        return False
    # Autograd's functions ask for versions, which inference tensors lack.
    if is_grad_enabled() and (is_inference_mode_enabled() or x.is_inference() or weight.is_inference()):
        return False
    return gains(x.shape[:-1].numel(), x.shape[-1], len(weight), dtype)


def may_inline(x: Any) -> bool:
    """Whether this is an eager call on a plain, contiguous `x`, which may skip the layers' own calls."""
    return may_fuse() and _is_plain(x)


def _is_plain(x: Any) -> bool:
    return type(x) is Tensor and is_dense(x) and x.dim() > 1 and x.is_contiguous()
