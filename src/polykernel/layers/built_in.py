"""The built-in kernels for norms and activations. A call that the formula does not cover falls back.

These functions run once per layer and token, so they read each attribute once and call little.
"""

from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn, strided
from torch.compiler import is_compiling, is_dynamo_compiling

from .. import ops
from .._compat.modules import has_hooks, own_parameters
from ..ops._context import widens_under_autocast
from ..ops.grouped_norm.reference import is_channels_last
from ..recognize import Activation, ComposedNorm, Formula, GroupNorm, Norm, Rope, compose, facts_hold, read
from .calls import (
    CANNOT_SAVE,
    CLASS_CHANGED,
    cannot_save,
    count_call,
    count_fallback,
    is_dense,
    is_ordinary,
    replayed,
)
from .overwritten import saving_copies

# Below this many elements a launch costs more than the work, and torch's own call from C++ is the cheapest.
SMALL_INPUT = 1 << 20
_SMALL_MAP, _MANY_MAPS = 32, 1024  # The C++ group norm takes at least a whole vector for each feature map.

SETTINGS_CHANGED = "its settings have changed since kernelize"
EXTRA_ARGUMENTS = "it was called with other arguments than were confirmed"
NOT_DENSE = "its input is not a plain, dense tensor"
UNCONFIRMED_DTYPE = "its dtypes were not confirmed"
UNCONFIRMED_SHAPE = "its input's shape was not confirmed"
UNCONFIRMED_STRIDES = "its input is not in row-major order"
_SMALL = "its input is small, and torch's single call is as fast"
_RESTORED = "it does not run the built-in kernel"


class BuiltInLayer(nn.Module):
    """Its `self` is the host module, whose record holds the formula."""

    can_torch_compile = True

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Somebody's wrapper may hold on to a forward after `restore`.
        record = getattr(self, "_polykernel", None)
        if record is None or (formula := record.formula) is None:
            return type(self).forward(self, *args, **kwargs)
        kind = formula.kind
        if not args or ((kwargs or len(args) > 1) and kind != "composed_norm"):
            output: Any = EXTRA_ARGUMENTS
        elif not (output := why_own_code(formula, args[0])):
            output = current_formula(self, record)
            if is_grad_enabled():
                output = CANNOT_SAVE if cannot_save() else replayed(self, "formula", output)
            if not isinstance(output, str):
                output = _KERNELS[kind](self, formula, args, kwargs)
                if not isinstance(output, str):
                    return output
        count_fallback(self, record.outcomes[0].kind, output)
        return type(self).forward(self, *args, **kwargs)


def why_own_code(formula: Formula, x: Any) -> str:
    """Empty if a kernel may take the place of a norm or an activation, for such an input."""
    if type(x) is not Tensor and not is_ordinary(x):
        return NOT_DENSE
    # On the CPU, torch's rms_norm is several calls in disguise. A compiled graph has no launch to save,
    # and a test of the size would make it recompile.
    call = formula.single_call
    if call and not (call == "rms_norm" and x.is_cpu) and (is_compiling() or x.numel() < SMALL_INPUT):
        return _SMALL
    return NOT_DENSE if x.layout != strided or x.is_nested else ""


def run_rms_norm(module: Any, norm: Norm, args: tuple[Tensor], _: object) -> Tensor | str:
    x = args[0]
    if isinstance(found := norm_arguments(module, norm, x, x.dtype), str):
        return found
    # Attention's heads, transposed already: normalised in memory's order, they need no copy.
    swapped = not (x.is_contiguous() or is_row_major(x))
    if swapped and not (norm.follows_strides and x.dim() > 2 and is_row_major(x := x.transpose(-2, -3))):
        return UNCONFIRMED_STRIDES
    count_call(module, "rms_norm", x)
    output = saving_copies(norm, ops.rms_norm, (x,), found[0], found[1], offset=norm.offset, casting=found[2])
    return output.transpose(-2, -3) if swapped else output


def _layer_norm(module: Any, norm: Norm, args: tuple[Tensor], _: object) -> Tensor | str:
    x = args[0]
    if isinstance(found := norm_arguments(module, norm, x, x.dtype), str):
        return found
    (weight, eps, _), bias = found, getattr(module, norm.bias) if norm.bias else None
    if not is_row_major(x):
        return UNCONFIRMED_STRIDES
    if norm.bias and not is_like(bias, weight, x):
        return "its bias is unlike its weight"
    count_call(module, "layer_norm", x)
    weight = weight + norm.offset if norm.offset else weight
    return saving_copies(norm, ops.layer_norm, (x,), weight, bias, eps)


def run_group_norm(
    module: Any,
    norm: GroupNorm,
    args: tuple[Tensor],
    _: object,
    activation: str | None = None,
    is_order_free: bool = False,
) -> Tensor | str:
    """Its result has eager's order in memory, unless that `is_order_free`."""
    x, parameters = args[0], [getattr(module, name) if name else None for name in (norm.weight, norm.bias)]
    if x.dim() < 2 or x.shape[1] % norm.groups or x.numel() <= norm.groups:
        return UNCONFIRMED_SHAPE
    if not all(each is None or (is_ordinary(each) and each.shape == x.shape[1:2]) for each in parameters):
        return "its weight or bias is not a plain vector for its input's channels"
    is_last = is_channels_last(x)
    if not (is_last or x.is_contiguous() or x.movedim(1, -1).is_contiguous()):
        return "its input is neither contiguous nor channels-last"
    if (
        x.is_cpu
        and not is_last
        and x.shape[0] * x.shape[1] >= _MANY_MAPS
        and x.shape[2:].numel() < _SMALL_MAP
    ):
        return "its feature maps are small, and torch's kernel is faster for those"
    count_call(module, "group_norm", x)
    is_reordered = is_last and not _keeps_channels_last(x.device)
    if not is_last or (is_reordered and not is_order_free):
        x = x.contiguous()
    # Where torch saves a widened or a contiguous copy, code may overwrite the input.
    is_copied = x is args[0] and (is_reordered or widens_under_autocast(x))
    options = norm.groups, *parameters, norm.eps
    return saving_copies(None if is_copied else norm, ops.group_norm, (x,), *options, activation=activation)


@cache
def _keeps_channels_last(device: torch.device) -> bool:
    """Whether torch's group norm does there."""
    x = torch.empty((1, 2, 2, 2), dtype=torch.float32, device=device, memory_format=torch.channels_last)
    return is_channels_last(torch.group_norm(x.zero_(), 1))


def _activation(module: Any, activation: Activation, args: tuple[Tensor], _: object) -> Any:
    if (x := args[0]).dtype not in activation.dtypes:
        return UNCONFIRMED_DTYPE
    if not (activation.follows_strides or is_row_major(x)):
        return UNCONFIRMED_STRIDES
    count_call(module, "activation", x, activation.operator)
    wide = activation.widens and widens_under_autocast(x)
    return saving_copies(activation, getattr(ops, activation.operator), (x.float() if wide else x,))


def _composed(module: Any, norm: ComposedNorm, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | str:
    if len(args) + len(kwargs) > 1 + bool(norm.gate) or not kwargs.keys() <= {norm.gate}:
        return EXTRA_ARGUMENTS
    x, gate = args[0], args[1] if len(args) > 1 else kwargs.get(norm.gate or "")
    if isinstance(found := norm_arguments(module, norm, x, x.dtype), str):
        return found
    if gate is not None and not (is_dense(gate) and gate.shape == x.shape):
        return "its gate is not a dense tensor of its input's shape"
    if not (is_row_major(x) and (gate is None or is_row_major(gate))):
        return UNCONFIRMED_STRIDES
    weight, eps, _ = found
    dtypes = (x.dtype, (x if weight is None else weight).dtype)
    dtype = norm.results.get(dtypes if gate is None else (*dtypes, gate.dtype))
    if dtype is None:
        return UNCONFIRMED_DTYPE
    count_call(module, "rms_norm", x)
    return saving_copies(norm, partial(compose, ops, norm), (x, gate), weight, eps, dtype)


_KERNELS: dict[str, Callable[..., Any]] = {
    "rms_norm": run_rms_norm,
    "layer_norm": _layer_norm,
    "group_norm": run_group_norm,
    "activation": _activation,
    "composed_norm": _composed,
}


def norm_arguments(module: Any, norm: Norm, x: Tensor, dtype: torch.dtype) -> tuple[Any, float, str] | str:
    """The weight, eps and casting for an input shaped like `x`, or why the formula does not cover it."""
    shape, width = x.shape, norm.width
    if not 0 < len(shape) <= norm.highest_rank or (width is not None and shape[-1] != width):
        return UNCONFIRMED_SHAPE
    weight: Any = None
    dtypes = (dtype, dtype)
    if norm.weight:
        # Module.__getattr__ is slow, and is needed only for a buffer or a parametrized weight.
        weight = own_parameters(module).get(norm.weight)
        if type(weight) is not nn.Parameter and not is_ordinary(weight := getattr(module, norm.weight)):
            return "its weight is not a plain tensor"
        if weight.dim() != 1 or weight.numel() != width:
            return "its weight's shape was not confirmed"
        dtypes = (dtype, weight.dtype)
    if dtypes not in norm.dtypes:
        return UNCONFIRMED_DTYPE
    eps: Any = norm.eps
    if isinstance(eps, tuple):
        eps = getattr(module, eps[0], None) if len(eps) == 1 else read(module, eps)
    if not (isinstance(eps, float) and eps >= 0):
        eps = None
    if is_grad_enabled() and ((first := replayed(module, "eps", eps)) is None or eps is None):
        eps = first
    if eps is None:
        return "its eps is not a float of zero or more"
    # The operator treats autocast as torch's layer_norm does, and a norm that is written out may differ.
    unlike_operator = not norm.single_call if norm.kind == "layer_norm" else norm.widens
    if unlike_operator and dtype != torch.float32 and widens_under_autocast(x):
        return "autocast gives its own code another dtype than the kernel's"
    return weight, eps, "gemma" if dtypes in norm.rounds_once else "llama"


def fusable_formula(module: Any, kind: str) -> Any:
    """The module's formula, if calling it would run only the built-in layer `kind`; or else why not."""
    record = getattr(module, "_polykernel", None)
    if record is None or (found := record.formula) is None or found.kind != kind:
        found = _RESTORED
    elif not isinstance(forward := module.forward, MethodType) or forward.__func__ is not record.function:
        found = "it has a forward of its own"
    elif has_hooks(module):
        found = "it has a hook"
    elif is_dynamo_compiling() or found.has_callable_facts or not found.facts.guard(module):
        found = current_formula(module, record)
    return replayed(module, "fusable", found) if is_grad_enabled() else found


def is_unchanged(module: Any, formula: Formula | Rope) -> bool:
    """`module` is None for the formula of a function."""
    return not (formula.has_callable_facts and is_compiling()) and facts_hold(module, formula)


def is_still(callee: object, function: object, formula: Formula | Rope) -> bool:
    """Whether `callee` is the function that was found to compute `formula`, and still does."""
    holds = callee is function and is_unchanged(None, formula)
    return replayed(formula, "callee", holds) if is_grad_enabled() else holds


def is_row_major(x: Tensor) -> bool:
    """Whether eager code makes contiguous results of `x`, as kernels do. A later `view` may rely on that."""
    if x.is_contiguous():
        return True
    strides = x.stride()
    return all(strides[axis - 1] >= strides[axis] for axis in range(1, len(strides)))


def current_formula(module: Any, record: Any) -> Any:
    """The formula in the record, or why it no longer holds."""
    formula = record.formula
    if not (is_dynamo_compiling() or formula.has_callable_facts) and formula.facts.guard(module):
        return formula  # The guard covers the class's forward.
    if type(module).forward is not record.function.__wrapped__:
        return CLASS_CHANGED
    if formula.has_callable_facts and is_compiling():
        return "torch.compile cannot check the functions among its settings"
    return formula if facts_hold(module, formula) else SETTINGS_CHANGED


def is_like(bias: Any, weight: Tensor | None, x: Tensor) -> bool:
    dtype = x.dtype if weight is None else weight.dtype
    return is_ordinary(bias) and bias.dtype == dtype and bias.shape == x.shape[-1:]
