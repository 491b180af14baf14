"""The built-in kernel layer for routed experts. Its `self` is the host module."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn, strided
from torch.compiler import is_compiling

from .. import ops
from .._compat.experts import APPLY_GATE, experts_implementation
from .._compat.modes import intercepted
from .._compat.modules import children, own_parameters
from ..ops._context import autocast_dtype, needs_pytorch_operators, needs_reference, widens_under_autocast
from ..recognize import Experts
from ..runtime import KERNEL_DTYPES
from ..runtime.program import PLAIN_TENSORS
from .built_in import EXTRA_ARGUMENTS, SETTINGS_CHANGED, fusable_formula, is_unchanged
from .calls import (
    CANNOT_SAVE,
    CLASS_CHANGED,
    cannot_save,
    count_call,
    count_fallback,
    latest_fallbacks,
    replayed,
)
from .overwritten import saving_copies

_ARGUMENTS = ("hidden_states", "top_k_index", "top_k_weights")
_INDICES = (torch.int64, torch.int32)


class RoutedExperts(nn.Module):
    can_torch_compile = True

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Somebody's wrapper may hold on to a forward after `restore`.
        record = getattr(self, "_polykernel", None)
        if record is not None and record.formula:
            named = [kwargs.get(name) for name in _ARGUMENTS[len(args) :]]
            fits = len(args) + len(kwargs) == len(_ARGUMENTS) and len(kwargs) == len(named)
            change = replayed(self, "change", _change(self, record))
            change = CANNOT_SAVE if torch.is_grad_enabled() and cannot_save() else change
            output = change or (_run(self, record.formula, *args, *named) if fits else EXTRA_ARGUMENTS)
            if not is_compiling() and (latest := latest_fallbacks(self)):
                latest.clear()
            if not isinstance(output, str):
                return output
            if not is_compiling():
                latest_fallbacks(self)["experts"] = f"in the latest call, {output}"
            count_fallback(self, "experts", output)
        return type(self).forward(self, *args, **kwargs)


def obstacle(module: Any, formula: Experts) -> str | None:
    """Why no call of the module can run the kernel as things stand, or None."""
    if (implementation := experts_implementation(module)) not in formula.implementations:
        if implementation in ("eager", None):
            return "its eager forward was not shown to compute what the experts interface does"
        return f"its experts_implementation is {implementation!r}"
    for name in formula.tensors:
        tensor = own_parameters(module).get(name)
        # FSDP makes a DTensor whole for the call.
        if tensor is not None and type(tensor) not in PLAIN_TENSORS and not hasattr(tensor, "device_mesh"):
            return f"its {name} is a {type(tensor).__name__}"
        if tensor is not None and tensor.dtype not in KERNEL_DTYPES:
            return f"its {name} is {tensor.dtype}"
    return None


def _change(module: Any, record: Any) -> str | None:
    """What has changed about the module, so that its formula no longer holds."""
    if type(module).forward is not record.function.__wrapped__:
        return CLASS_CHANGED
    formula, implementation = record.formula, experts_implementation(module)
    if implementation not in formula.implementations:
        return f"its experts_implementation is {implementation!r}"
    if formula.gated and implementation in ("eager", None) and not _has_own_gate(module, formula):
        return "its gate was replaced, and its eager forward may have the old one written out"
    return None if is_unchanged(module, formula) else SETTINGS_CHANGED


def _has_own_gate(module: Any, formula: Experts) -> bool:
    own = getattr(module, APPLY_GATE)
    return isinstance(own, MethodType) and own.__func__ is formula.method and own.__self__ is module


def _run(module: Any, formula: Experts, x: Any, experts: Any, gates: Any) -> Tensor | str:
    """The layer's output, or why the formula does not cover this call."""
    compiling = is_compiling()
    if not (_is_plain(x) and _is_plain(gates) and type(experts) is Tensor and experts.dtype in _INDICES):
        return "its arguments are not plain tensors of dtypes that the kernel takes"
    if x.dim() != 2 or experts.dim() != 2 or gates.shape != experts.shape or experts.shape[0] != x.shape[0]:
        return "its arguments' shapes were not confirmed"
    # Compiled, traced or under vmap, the reference copies a weight for each slot.
    if compiling and needs_reference(x.to(autocast_dtype(x) or x.dtype), operator="moe"):
        return "under torch.compile, its own code takes less memory than the reference"
    if not compiling and intercepted() and needs_pytorch_operators([x]):
        return "under torch.func or a trace, its own code takes less memory than the reference"
    parameters, tensors = own_parameters(module), []
    dtype, cast = x.dtype, autocast_dtype(x)
    for name in formula.tensors:
        # Module.__getattr__ is slow, and is needed only for a weight that an adapter computes.
        tensor: Any = parameters[name] if name in parameters else getattr(module, name, None)
        if not _is_plain(tensor) or (tensor.dtype != dtype and cast is None):
            return "its weights are not plain tensors of its input's dtype"
        tensors.append(tensor)
    up, down, *biases = tensors
    if up.dim() != 3 or down.dim() != 3 or up.shape[0] != module.num_experts:
        return "its weights' shapes were not confirmed"
    activation = _gated_operator(module, formula, x, cast or dtype) if formula.gated else None
    name = APPLY_GATE if formula.gated else "act_fn"
    activation = activation or partial(_keeping_dtype, getattr(module, name))
    if formula.transposed:
        up, down = up.mT, down.mT
    up_bias, down_bias = biases or (None, None)
    options: dict[str, Any] = {"gate_up_bias": up_bias, "down_bias": down_bias, "activation": activation}
    output = saving_copies(formula, ops.moe, (x, experts, gates), up, down, **options)
    count_call(module, "experts", output, "moe")
    return output if output.dtype == dtype else output.to(dtype)


def _keeping_dtype(activation: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    return activation(rows).to(rows.dtype)  # transformers' grouped GEMM casts its input too.


def _is_plain(value: Any) -> bool:
    return type(value) in PLAIN_TENSORS and value.dtype in KERNEL_DTYPES and value.layout == strided


def _gated_operator(
    module: Any, formula: Experts, x: Tensor, dtype: torch.dtype
) -> Callable[..., Any] | None:
    """The operator that does the work of the module's gate, if it still does."""
    if (gate := formula.gate) is None:
        return None
    holds = _has_own_gate(module, formula) and is_unchanged(module, gate)
    if not replayed(module, "gate", holds):
        return None
    for name, operator in gate.activations:
        found = fusable_formula(children(module).get(name), "activation")
        if isinstance(found, str) or found.operator != operator or dtype not in found.dtypes:
            return None
        if found.widens and widens_under_autocast(x):
            return None
    for name, _ in gate.activations:
        count_call(children(module)[name], "activation", x)
    function: Callable[..., Any] = getattr(ops, gate.operator)
    return partial(function, **gate.options) if gate.options else function
