"""Whether a linear layer's product may be made without calling the layer."""

from typing import Any

from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled

from ...runtime import KERNEL_DTYPES
from ...runtime.program import PLAIN_TENSORS
from ..built_in import has_hooks, is_dense


def is_linear(layer: object) -> bool:
    """Whether its class has torch's own forward, which a patch would wrap or replace."""
    forward: Any = getattr(type(layer), "forward", None)
    return getattr(forward, "__globals__", None) is vars(nn.modules.linear) and forward is nn.Linear.forward


def linear_parameters(layer: Any, x: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias, if calling the layer on a tensor like `x` would do nothing but `linear`."""
    if not is_linear(layer) or "forward" in layer.__dict__ or has_hooks(layer):
        return None
    # A parametrized one is not among these.
    weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias", False)
    if type(weight) not in PLAIN_TENSORS or not (bias is None or type(bias) in PLAIN_TENSORS):
        return None
    dtypes = weight.dtype, x.dtype
    if dtypes[1] not in KERNEL_DTYPES or not is_dense(weight) or weight.dim() != 2 or weight.numel() == 0:
        return None
    mixes = dtypes[0] in KERNEL_DTYPES and _is_any_autocast_enabled()
    return (weight, bias) if dtypes[0] == dtypes[1] or mixes else None
