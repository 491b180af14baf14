"""The built-in kernel layers. Each runs the host's own code for any call that its formula does not cover.

Their `self` is the host module, whose record in `_polykernel` holds its formula. These functions run
once per layer and token, so they read each attribute once and call little.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn, strided
from torch.compiler import is_compiling
from torch.nn.modules.module import (
    _global_backward_hooks,
    _global_backward_pre_hooks,
    _global_forward_hooks,
    _global_forward_pre_hooks,
)

from .. import ops
from ..ops._operator import widens_under_autocast
from ..recognize import Activation, ComposedNorm, Formula, Norm, compose, facts_hold, read

# Below this many elements a launch costs more than the work, and torch's own call from C++ is the cheapest.
SMALL_INPUT = 1 << 20


class RMSNorm(nn.Module):
    can_torch_compile = True

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        norm = _formula_for(self, args, kwargs)
        if norm is not None and (found := norm_arguments(self, norm, x := args[0], x.dtype)) is not None:
            weight, eps, casting = found
            if is_row_major(x):
                return ops.rms_norm(x, weight, eps, offset=norm.offset, casting=casting)
            # Attention's heads, transposed already: normalised in memory's order, they need no copy.
            if norm.follows_strides and x.dim() > 2 and is_row_major(rows := x.transpose(-2, -3)):
                return ops.rms_norm(rows, weight, eps, offset=norm.offset, casting=casting).transpose(-2, -3)
        return type(self).forward(self, *args, **kwargs)


class ComposedRMSNorm(nn.Module):
    """Stands in for RMSNorm where the formula has a gate or groups."""

    can_torch_compile = True

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        norm: ComposedNorm | None = _formula_for(self, args[:1], {})
        if (
            norm is not None
            and len(args) + len(kwargs) <= 1 + bool(norm.gate)
            and kwargs.keys() <= {norm.gate}
        ):
            x, gate = args[0], args[1] if len(args) > 1 else kwargs.get(norm.gate or "")
            found = norm_arguments(self, norm, x, x.dtype)
            gate_fits = gate is None or (is_dense(gate) and gate.shape == x.shape and is_row_major(gate))
            if found is not None and gate_fits and is_row_major(x):
                weight, eps, _ = found
                dtypes = (x.dtype, (x if weight is None else weight).dtype)
                dtype = norm.results.get(dtypes if gate is None else (*dtypes, gate.dtype))
                if dtype is not None:
                    return compose(ops, norm, x, gate, weight, eps, dtype)
        return type(self).forward(self, *args, **kwargs)


class LayerNorm(nn.Module):
    can_torch_compile = True

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        norm = _formula_for(self, args, kwargs)
        if norm is not None:
            found = norm_arguments(self, norm, x := args[0], x.dtype)
            bias = getattr(self, norm.bias) if norm.bias else None
            if found is not None and is_row_major(x) and (not norm.bias or _is_like(bias, found[0], x)):
                return ops.layer_norm(x, found[0] + norm.offset if norm.offset else found[0], bias, found[1])
        return type(self).forward(self, *args, **kwargs)


class Elementwise(nn.Module):
    can_torch_compile = True

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        activation: Activation | None = _formula_for(self, args, kwargs)
        if (
            activation is not None
            and (x := args[0]).dtype in activation.dtypes
            and (activation.follows_strides or is_row_major(x))
            and is_unchanged(self, activation)
        ):
            wide = activation.widens and widens_under_autocast(x)
            return getattr(ops, activation.operator)(x.float() if wide else x)
        return type(self).forward(self, *args, **kwargs)


BUILT_IN_LAYERS: dict[str, type] = {"rms_norm": RMSNorm, "layer_norm": LayerNorm, "activation": Elementwise}


def norm_arguments(module: Any, norm: Norm, x: Tensor, dtype: torch.dtype) -> tuple[Any, float, str] | None:
    """The weight, eps and casting for an input shaped like `x`, or None if the formula does not cover it."""
    shape, width = x.shape, norm.width
    if not 0 < len(shape) <= norm.highest_rank or (width is not None and shape[-1] != width):
        return None
    weight = None
    dtypes = (dtype, dtype)
    if norm.weight:
        # Module.__getattr__ is slow, and is needed only for a buffer or a parametrized weight.
        weight = module._parameters.get(norm.weight)
        if weight is None and not isinstance(weight := getattr(module, norm.weight), Tensor):
            return None
        if weight.shape != (width,):
            return None
        dtypes = (dtype, weight.dtype)
    eps = read(module, norm.eps) if isinstance(norm.eps, tuple) else norm.eps
    if dtypes not in norm.dtypes or not isinstance(eps, float) or not eps >= 0:
        return None
    if norm.facts and not is_unchanged(module, norm):
        return None
    # The operator treats autocast as torch's layer_norm does, and a norm that is written out may differ.
    unlike_operator = not norm.single_call if norm.kind == "layer_norm" else norm.widens
    if unlike_operator and dtype != torch.float32 and widens_under_autocast(x):
        return None
    return weight, eps, "gemma" if dtypes in norm.rounds_once else "llama"


def fusable_formula(module: Any, kind: str) -> Any:
    """The module's formula, if calling it would run the built-in layer `kind` and nothing else; or None."""
    record = getattr(module, "_polykernel", None)
    if record is None or record.formula is None or record.formula.kind != kind:
        return None
    if not isinstance(forward := module.forward, MethodType) or forward.__func__ is not record.function:
        return None
    patched = type(module).forward is not record.function.__wrapped__  # type: ignore[attr-defined]
    return None if patched or has_hooks(module) else record.formula


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module would run anything besides its forward."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _global_forward_hooks
        or _global_forward_pre_hooks
        or _global_backward_hooks
        or _global_backward_pre_hooks
        or type(module).__call__ is not nn.Module.__call__
    )


def is_unchanged(module: nn.Module, formula: Formula) -> bool:
    return not (formula.has_callable_facts and is_compiling()) and facts_hold(module, formula)


def is_row_major(x: Tensor) -> bool:
    """Whether eager code makes contiguous results of `x`, as kernels do. A later `view` may rely on that."""
    if x.is_contiguous():
        return True
    strides = x.stride()
    return all(strides[axis - 1] >= strides[axis] for axis in range(1, len(strides)))


def is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == strided and not value.is_nested


def _formula_for(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The module's formula, if this is a call with one tensor that is worth a kernel. Otherwise None."""
    # Somebody's wrapper may hold on to a forward after `restore`.
    record = getattr(module, "_polykernel", None)
    if record is None or record.formula is None or type(module).forward is not record.function.__wrapped__:
        return None
    if kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
        return None
    x, call = args[0], record.formula.single_call
    # On the CPU, torch's rms_norm is several calls in disguise. A compiled graph has no launch to save, and
    # a test of the size would make it recompile.
    if call and not (call == "rms_norm" and x.is_cpu) and (is_compiling() or x.numel() < SMALL_INPUT):
        return None
    return record.formula if x.layout == strided and not x.is_nested else None


def _is_like(bias: object, weight: Tensor | None, x: Tensor) -> bool:
    dtype = x.dtype if weight is None else weight.dtype
    return isinstance(bias, Tensor) and bias.dtype == dtype and bias.shape == x.shape[-1:]
