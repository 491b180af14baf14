"""When a linear layer may run inside an autograd function of ours, and its backward in place."""

from collections.abc import Sequence
from types import BuiltinFunctionType
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from ..._compat.autograd import saved_tensors_hooks
from ..._compat.modes import has_function_modes, intercepted, may_autocast
from ...runtime import backends
from .._context import backend_for, needs_reference_backward, runs_directly
from .._plans import new_cache

_SERVED = new_cache()


def may_fuse() -> bool:
    """Whether nothing but autograd is recording, and no patch or function mode stands in for `F.linear`.

    Checkpointing, which hooks the saved tensors, must see the same ones in both of its passes, and skips a
    last GEMM only if that is torch's own.
    """
    return not (is_compiling() or intercepted() or saved_tensors_hooks(False)) and linear_is_torchs()


def linear_is_torchs() -> bool:
    return type(functional.linear) is BuiltinFunctionType and not has_function_modes()


def has_kernel(x: Tensor) -> bool:
    """False where the vendor has operators of its own, which the fusions would pass by."""
    key = forced, device, dtype = backends.forced, x.device, x.dtype
    if key not in _SERVED:
        is_served = backend_for(forced, device, (dtype,)) != "reference"
        _SERVED[key] = is_served and not backends.own_operators(device)
    return bool(_SERVED[key] and x.numel())


def is_plain_backward(grads: Sequence[Any]) -> bool:
    """Whether nothing differentiates, batches or traces this backward."""
    return runs_directly(grads) and not needs_reference_backward(grads)


def is_ordinary_backward(tensors: Sequence[Any]) -> bool:
    """Whether autocast is off too."""
    return is_plain_backward(tensors) and not may_autocast()
