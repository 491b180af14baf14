"""The built-in kernel layer for routed experts. As in `built_in`, its `self` is the host module."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn, strided
from torch.compiler import is_compiling

from .. import ops
from ..ops._context import autocast_dtype, intercepted, needs_pytorch_operators, needs_reference
from ..ops._operator import widens_under_autocast
from ..recognize import Experts
from ..runtime import KERNEL_DTYPES
from ..runtime.program import PLAIN_TENSORS
from .built_in import fusable_formula, is_unchanged

_ARGUMENTS = ("hidden_states", "top_k_index", "top_k_weights")
_INDICES = (torch.int64, torch.int32)
_UNCOVERED = "in the latest call, its arguments or weights were not plain tensors that the kernel takes"


class RoutedExperts(nn.Module):
    can_torch_compile = True

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Somebody's wrapper may hold on to a forward after `restore`.
        record = getattr(self, "_polykernel", None)
        if record is not None and record.formula and type(self).forward is record.function.__wrapped__:
            named = [kwargs.get(name) for name in _ARGUMENTS[len(args) :]]
            fits = len(args) + len(kwargs) == len(_ARGUMENTS) and len(kwargs) == len(named)
            output = _run(self, record.formula, *args, *named) if fits else None
            if not is_compiling() and (output is None or record.lapses):
                record.lapses = {"experts": _UNCOVERED} if output is None else {}
            if output is not None:
                return output
        return type(self).forward(self, *args, **kwargs)


def obstacle(module: Any, formula: Experts) -> str | None:
    """Why no call of the module can run the kernel as things stand, or None."""
    if (implementation := module.config._experts_implementation) not in formula.implementations:
        if implementation in ("eager", None):
            return "its eager forward was not shown to compute what the experts interface does"
        return f"its experts_implementation is {implementation!r}"
    for name in formula.tensors:
        tensor = module._parameters.get(name)
        # FSDP makes a DTensor whole for the call.
        if tensor is not None and type(tensor) not in PLAIN_TENSORS and not hasattr(tensor, "device_mesh"):
            return f"its {name} is a {type(tensor).__name__}"
        if tensor is not None and tensor.dtype not in KERNEL_DTYPES:
            return f"its {name} is {tensor.dtype}"
    return None


def _run(module: Any, formula: Experts, x: Any, experts: Any, gates: Any) -> Tensor | None:
    """The layer's output, or None if the formula does not cover this call."""
    implementation = module.config._experts_implementation
    if implementation not in formula.implementations or not is_unchanged(module, formula):
        return None
    if not (_is_plain(x) and _is_plain(gates) and type(experts) is Tensor and experts.dtype in _INDICES):
        return None
    if x.dim() != 2 or experts.dim() != 2 or gates.shape != experts.shape or experts.shape[0] != x.shape[0]:
        return None
    # Compiled, traced or under vmap, the reference copies a weight for each slot.
    if needs_reference(x) if is_compiling() else intercepted() and needs_pytorch_operators([x]):
        return None
    parameters, tensors = module._parameters, []
    dtype, cast = x.dtype, autocast_dtype(x)
    for name in formula.tensors:
        # Module.__getattr__ is slow, and is needed only for a weight that an adapter computes.
        tensor: Any = parameters[name] if name in parameters else getattr(module, name, None)
        if not _is_plain(tensor) or (tensor.dtype != dtype and cast is None):
            return None
        tensors.append(tensor)
    up, down, *biases = tensors
    if up.dim() != 3 or down.dim() != 3 or up.shape[0] != module.num_experts:
        return None
    own, activation = module._apply_gate if formula.gated else module.act_fn, None
    if (
        formula.gated
        and isinstance(own, MethodType)
        and own.__func__ is formula.method
        and own.__self__ is module
    ):
        activation = _gated_operator(module, formula, x, cast or dtype)
    elif formula.gated and implementation in ("eager", None):  # It may have the old gate written out.
        return None
    activation = activation or partial(_keeping_dtype, own)
    if formula.transposed:
        up, down = up.mT, down.mT
    up_bias, down_bias = biases or (None, None)
    output = ops.moe(
        x, experts, gates, up, down, gate_up_bias=up_bias, down_bias=down_bias, activation=activation
    )
    return output if output.dtype == dtype else output.to(dtype)


def _keeping_dtype(activation: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    return activation(rows).to(rows.dtype)  # transformers' grouped product casts its input too.


def _is_plain(value: Any) -> bool:
    return type(value) in PLAIN_TENSORS and value.dtype in KERNEL_DTYPES and value.layout == strided


def _gated_operator(
    module: Any, formula: Experts, x: Tensor, dtype: torch.dtype
) -> Callable[..., Any] | None:
    """The operator that does the work of the module's `_apply_gate`, if it still does."""
    gate = formula.gate
    if gate is None or (gate.facts and not is_unchanged(module, gate)):
        return None
    for name, operator in gate.activations:
        child = module._modules.get(name)
        found = fusable_formula(child, "activation")
        if found is None or found.operator != operator or dtype not in found.dtypes:
            return None
        if (found.facts and not is_unchanged(child, found)) or (found.widens and widens_under_autocast(x)):
            return None
    function: Callable[..., Any] = getattr(ops, gate.operator)
    return partial(function, **gate.options) if gate.options else function
