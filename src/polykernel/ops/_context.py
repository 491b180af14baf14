"""What torch is doing around a call, and so which ways to a kernel are open."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from .._compat.modes import (
    assume_constant_result,
    in_forward_ad,
    in_func_transform,
    intercepted,
    may_autocast,
)
from .._compat.tensors import TRACING_TENSORS, is_batched_gradient, is_pending, is_zero_tensor
from ..runtime import backends, cpu
from ..runtime.cpu.calls import HUGE_PAGES_FROM_BYTES
from ..runtime.program import PLAIN_TENSORS


def runs_directly(args: Sequence[Any]) -> bool:
    """Whether a kernel may be launched on these tensors without torch's dispatcher."""
    if is_compiling() or intercepted():
        return False
    for arg in args:  # `is_plain`, without a call for each.
        if isinstance(arg, Tensor) and (
            type(arg) not in PLAIN_TENSORS or arg.is_neg() or is_zero_tensor(arg)
        ):
            return False
    return True


def may_wait(x: Tensor) -> bool:
    """Whether the host may wait for the device, which it may not in a graph."""
    if not runs_directly([x]) or x.is_meta:
        return False
    capturing = getattr(torch.get_device_module(x.device), "is_current_stream_capturing", None)
    return capturing is None or not capturing()


def needs_pytorch_operators(args: Sequence[Any]) -> bool:
    """torch.func, forward-mode AD, torch.jit.trace and subclasses such as DTensor have no rules for ours."""
    traced = torch.jit.is_tracing()  # type: ignore[attr-defined]
    return bool(traced or in_func_transform() or in_forward_ad() or any(_foreign(arg) for arg in args))


def needs_reference(first: Tensor, *others: Tensor | None, operator: str = "") -> bool:
    """Whether no kernel serves these tensors. The first one's dtype decides."""
    tensors = [first, *(tensor for tensor in others if tensor is not None)]
    if needs_pytorch_operators(tensors) or any(tensor.numel() == 0 for tensor in tensors):
        return True
    return backend_for(backends.forced, first.device, (first.dtype,), operator) == "reference"


def needs_reference_backward(grads: Sequence[Any]) -> bool:
    """Whether backward is itself differentiated, or runs under vmap, whose tensors have no memory."""
    if is_grad_enabled():
        return True
    if is_compiling():
        return False
    return in_func_transform() or any(grad is not None and is_batched_gradient(grad) for grad in grads)


def dense(grads: tuple[Any, ...]) -> tuple[Any, ...]:
    """A sparse gradient, as from `gather` or `embedding`, gets its zeros."""
    for grad in grads:
        if grad is not None and grad.layout is not torch.strided:
            return tuple(each if each is None else each.to_dense() for each in grads)
    return grads


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype in which autocast would run a GEMM of `x`, if it is on."""
    if may_autocast() and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return None


def widens_under_autocast(x: Tensor) -> bool:
    """Whether autocast runs its fp32 list (layer_norm, pow) in fp32 here. On the CPU that list is shorter."""
    if not may_autocast() or not isinstance(x, Tensor) or x.dtype not in (torch.float16, torch.bfloat16):
        return False
    return x.device.type not in ("cpu", "meta") and torch.is_autocast_enabled(x.device.type)


@assume_constant_result
def backend_for(
    forced: str | None, device: torch.device, dtypes: tuple[torch.dtype, ...], operator: str = ""
) -> str:
    """`forced` is an argument so that a compiled graph is guarded on it."""
    if operator.endswith("_backward"):
        return backends.backward_backend(device, dtypes, operator)
    return backends.choose_backend(device, dtypes, operator).backend


def own_operator(name: str, args: Sequence[Any]) -> Callable[..., Any] | None:
    """The implementation by the vendor of the first argument's device, if it has one and may be used."""
    if not (args and isinstance(args[0], Tensor) and _has_own(name, backends.forced, args[0].device)):
        return None
    return None if needs_pytorch_operators(args) else backends.own_operators(args[0].device)[name]


@assume_constant_result
def _has_own(name: str, forced: str | None, device: torch.device) -> bool:
    return name in backends.own_operators(device)


def _foreign(arg: Any) -> bool:
    if type(arg) in PLAIN_TENSORS:
        return not is_compiling() and is_batched_gradient(arg)
    return isinstance(arg, Tensor) and not isinstance(arg, TRACING_TENSORS) and not is_pending(arg)


def prefer_huge_pages(tensor: Tensor) -> Tensor:
    """Give a dense tensor that was just allocated, on any device, the hint that a plan's outputs get."""
    if tensor.is_cpu and tensor.nbytes >= HUGE_PAGES_FROM_BYTES and not cpu.missing():
        cpu.kernels().prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor
