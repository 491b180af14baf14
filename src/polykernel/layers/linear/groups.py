"""Whether a call of linear layers with adapters or quantised weights may run as a `Group`."""

import sys
from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, nn, strided
from torch.compiler import is_compiling

from ..._compat.modes import intercepted
from ..._compat.modules import forward_of, is_linear, own_parameters
from ...ops import fp8
from ...ops._context import autocast_dtype
from ...ops.projection.conditions import has_kernel, linear_is_torchs
from ...ops.projection.core import Group, Linear
from ...ops.projection.fp8 import Fp8Group
from ...runtime import KERNEL_DTYPES
from ...runtime.program import PLAIN_TENSORS
from .bitsandbytes import is_4bit, quantized_weight
from .fp8 import is_fp8, owner_of, why_not_fp8
from .peft import WATCHED, is_lora, is_watched, parts_in_forward, runs_our_forward

KIND = "linear"

TRACED = "a dispatch mode, a function mode, torch.func or a patch of torch's linear was in force"
_INPUT = "its input was not a plain, dense tensor that a kernel serves"
_BASE = "its base layer is neither a plain linear layer nor a 4-bit one"
NOT_READY = "bitsandbytes had yet to set its 4-bit layer up, or has it in another layout"
_DTYPES = "its dtypes differ, and only bf16 or autocast allows for that"
NO_ADAPTER = "it had no adapter to apply"
_DECODING = "bitsandbytes has its own kernel for a few tokens"
_NOT_OURS = "it has not been kernelized"
# Below this many rows, unpacking the weight takes longer than bitsandbytes' fused kernel.
_FEW_ROWS = 8


class Call(NamedTuple):
    group: Group
    result_dtype: torch.dtype  # A 4-bit layer's is its input's.


def is_adapted(layer: object) -> bool:
    if type(layer) is nn.Linear:
        return "forward" in layer.__dict__ and is_fp8(layer)
    return is_lora(layer) or is_4bit(layer) or is_fp8(layer)


def is_projection(layer: object) -> bool:
    return is_linear(layer) or is_adapted(layer)


def why_not_inlined(x: Any) -> str | None:
    if is_compiling() or intercepted() or not linear_is_torchs():
        return TRACED
    is_plain = type(x) is Tensor and x.layout is strided and not x.is_nested and x.dim() > 1
    return None if is_plain and x.dtype in KERNEL_DTYPES and has_kernel(x) else _INPUT


def call_of(layers: Sequence[Any], x: Tensor, *, is_inside: bool = False) -> Call | str:
    """For an input with the dtype and device of `x`. It `is_inside` if the layer's own forward asks."""
    linears, chosen, cast, dtypes = [], [], autocast_dtype(x), set()
    for layer in layers:
        if not is_inside and is_watched(layer):
            return WATCHED
        if not is_inside and is_adapted(layer) and not runs_our_forward(layer):
            return _NOT_OURS
        if isinstance(linear := _linear_of(layer, x), str):
            return linear
        weight, bias, adapters = linear
        dtype = cast or weight.dtype
        if isinstance(weight, Tensor):
            dtypes.add((dtype, dtype))
            fits = cast or (x.dtype is dtype and (bias is None or bias.dtype is dtype))
        else:
            dtypes.add((dtype, x.dtype))
            fits = x.dtype is dtype or torch.float16 not in (x.dtype, dtype) or x.dtype is torch.float32
        # PEFT computes in an adapter's own dtype. bf16 has its range, and fp16 does not.
        for adapter in adapters:
            own = adapter.down.dtype
            fits = fits and own in KERNEL_DTYPES and (cast or own is dtype or dtype is not torch.float16)
        if not fits or weight.dtype not in KERNEL_DTYPES:
            return _DTYPES
        linears.append(linear)
        chosen.append(owner_of(layer) is not None and gcd(*weight.shape) % fp8.MULTIPLE == 0)
    if len(dtypes) > 1:
        return _DTYPES
    ((dtype, result_dtype),) = dtypes
    if any(chosen) and dtype is torch.bfloat16 and fp8.has_fp8(x.device):
        return Call(Fp8Group(linears, x.device, chosen), result_dtype)
    return Call(Group(linears, dtype, x.device), result_dtype)


def why_no_gain(group: Group, x: Tensor) -> str | None:
    """Dropout always runs ours: both passes of a reentrant checkpoint must draw the same numbers."""
    if group.is_dense:
        return None if group.members or why_not_fp8(group, x.shape[:-1].numel()) is None else NO_ADAPTER
    is_decoding = not (is_grad_enabled() or group.has_dropout) and x.numel() < _FEW_ROWS * x.shape[-1]
    return _DECODING if is_decoding else None


def _linear_of(layer: Any, x: Tensor) -> Linear | str:
    adapters: Any = ()
    if type(layer) is not nn.Linear and is_lora(layer):
        if isinstance(parts := parts_in_forward(layer), str):
            return parts
        layer, adapters = parts
        if is_watched(layer):
            return WATCHED
    parameters: Any = own_parameters(layer)  # A parametrized one is not among these.
    weight, bias = parameters.get("weight"), parameters.get("bias", False)
    if not (bias is None or type(bias) in PLAIN_TENSORS):
        return _BASE
    if is_linear(layer):
        weight = weight if type(weight) in PLAIN_TENSORS and weight.layout is strided else None
    elif is_4bit(layer):
        if (weight := quantized_weight(layer, x)) is None:
            return NOT_READY
    else:
        is_frozen = type(weight) in PLAIN_TENSORS and not weight.requires_grad
        weight = weight.t() if is_frozen and _is_transposed_linear(layer) else None
    return _BASE if weight is None else Linear(weight, bias, adapters)


def _is_transposed_linear(layer: object) -> bool:
    """GPT-2's `Conv1D`."""
    home = sys.modules.get("transformers.pytorch_utils")
    forward = forward_of(type(layer))
    return home is not None and forward is home.Conv1D.forward and forward.__globals__ is vars(home)
