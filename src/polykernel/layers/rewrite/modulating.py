"""What the modulation rules run. Each function gets the pending last operation of its expression."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, float32, is_grad_enabled

from ... import ops
from ...ops._context import needs_reference, widens_under_autocast
from ...ops._plans import new_cache, remember
from ...ops.modulation.operators import has_kernel_layout
from ...runtime import KERNEL_DTYPES
from ...runtime.program import PLAIN_TENSORS, signature
from ..built_in import is_row_major, norm_arguments
from ..calls import count_call, count_fallback, is_dense
from ..overwritten import saving_copies
from .pending import Pending, before_cast, force, parts_of

KIND = "modulation"
_PATCHED = "torch's arithmetic is patched"
_NOT_PLAIN = "its operands are not plain fp32, fp16 or bf16 tensors on one device"
_UNFIT = "it has no vector for each sample or token"
_STRIDES = "its operands are not in row-major order"
_AFFINE = "its norm has parameters"
_NORMS = {"layer_norm": "layer", "rms_norm": "rms"}
_FITTING = new_cache()


class _Operand:
    """A tensor before any widening, and the dtype in which the model's code goes on with it."""

    __slots__ = ("dtype", "is_widened", "tensor")

    def __init__(self, value: Any, dtype: Any = None) -> None:
        if type(value) is Pending:
            widened = parts_of(value, "float")
            value, dtype = (force(widened[0]), float32) if widened else (force(value), dtype)
        own: Any = getattr(value, "dtype", None)
        self.tensor, self.dtype, self.is_widened = value, dtype or own, bool(dtype) and dtype != own


def gated_add(module: Any, last: Any) -> Any:
    total, dtype = before_cast(last)
    if isinstance(found := _gated(total), str):
        count_fallback(module, KIND, found)
        return force(last)
    _, gate, x = found
    count_call(module, KIND, x.tensor)
    tensors, dtype = [each.tensor for each in found], dtype or _promoted(found)
    total.result = _run(ops.gated_add, tensors, [False, *_unsaved(gate, x)], dtype=dtype)
    return force(last)


def modulate(module: Any, last: Any) -> Any:
    result, dtype = before_cast(last)
    product, *shifts = parts_of(result, "shift") or (result,)
    if (factors := parts_of(product, "scale")) is None:
        count_fallback(module, KIND, _PATCHED)
        return force(last)
    normed, factor = factors
    # In training the kernel saves the factor, as eager code does, and not a scale that may be overwritten.
    one_plus = None if is_grad_enabled() else parts_of(factor, "offset")
    vectors = [_Operand(each) for each in (one_plus[1] if one_plus else factor, *shifts)]
    source, norm = parts_of(normed, "layer_norm") or parts_of(normed, "rms_norm") or (normed, None)
    gated = _gated(source)
    if isinstance(gated, str) or gated[1].tensor.shape != getattr(vectors[0].tensor, "shape", None):
        gated = ()
        if parts_of(source, "add"):
            gated_add(module, source)
    x = _Operand(gated[0].tensor, _promoted(gated)) if gated else _Operand(source)
    options: dict[str, Any] = {"offset": float(bool(one_plus))}
    is_torchs = norm is not None and norm.single_call == "layer_norm"
    reason = _why_unfit([x], vectors, in_any_order=is_torchs)
    if not reason and norm is not None:
        found = (
            _AFFINE if norm.weight or norm.bias else norm_arguments(normed.callee, norm, x.tensor, x.dtype)
        )
        reason = found if isinstance(found, str) else ""
        options |= {"norm": _NORMS[norm.kind], "eps": found[1]}
        x = _Operand(x.tensor, float32) if is_torchs and widens_under_autocast(x.tensor) else x
    if reason:
        count_fallback(module, KIND, reason)
        return force(last)
    count_call(module, KIND, x.tensor, fused=() if norm is None else ((normed.callee, norm.kind),))
    options["dtype"] = dtype or _promoted([x, *vectors])
    tensors = [each.tensor for each in (*(gated or [x]), *vectors)]
    is_tracked = any(each.tensor.requires_grad for each in gated or [x])
    if gated:
        unsaved = False, *_unsaved(*gated[1:]), not is_tracked
        result.result, source.result = _run(ops.gated_add_modulate, tensors, unsaved, **options)
    else:
        is_saved = not x.is_widened and (norm is None or (is_torchs and is_tracked))
        result.result = _run(ops.modulate, tensors, (not is_saved, not is_tracked), **options)
    return force(last)


def _gated(total: Any) -> Sequence[_Operand] | str:
    """The residual, the gate and the branch, or why they do not fit."""
    terms = parts_of(total, "add")
    if terms is None or (factors := parts_of(terms[1], "gate")) is None:
        return _PATCHED
    residual, gate, x = map(_Operand, (terms[0], *factors))
    if getattr(x.tensor, "shape", None) != getattr(residual.tensor, "shape", None):
        gate, x = x, gate
    return _why_unfit([residual, x], [gate]) or (residual, gate, x)


def _why_unfit(matrices: Sequence[_Operand], vectors: Sequence[_Operand], in_any_order: bool = False) -> str:
    """Empty if the kernels take them. torch's layer norm has a row-major result for an x `in_any_order`."""
    operands = *matrices, *vectors
    tensors = tuple([each.tensor for each in operands])
    try:  # A block of Flux asks eight times, and waits for the host.
        is_known = (key := signature(tensors, None, in_any_order), len(matrices)) in _FITTING
    except (TypeError, RuntimeError, BufferError):
        is_known, key = False, None
    if not is_known:
        if reason := _why_layout_unfit(tensors, len(matrices), in_any_order):
            return reason
        if key is not None:
            remember(_FITTING, (key, len(matrices)), True)
    for each in operands:
        if each.is_widened and needs_reference(tensors[0]):
            return "there is no kernel for this call, and the reference would not widen as it does"
    return ""


def _why_layout_unfit(tensors: Sequence[Any], matrices: int, in_any_order: bool) -> str:
    x, vector, shift = tensors[0], tensors[matrices], tensors[-1]
    for each in tensors:
        is_plain = type(each) in PLAIN_TENSORS and is_dense(each)
        if not is_plain or each.dtype not in KERNEL_DTYPES or each.device != x.device:
            return _NOT_PLAIN
    if x.shape != tensors[matrices - 1].shape or not has_kernel_layout(x, vector, shift):
        return _UNFIT
    if shift.dtype != vector.dtype:
        return "its scale and shift have different dtypes"
    return "" if all(map(is_row_major, tensors[in_any_order:])) else _STRIDES


def _promoted(operands: Sequence[_Operand]) -> torch.dtype:
    dtypes: list[torch.dtype] = [each.dtype for each in operands]
    return reduce(torch.promote_types, dtypes)


def _unsaved(gate: _Operand, x: _Operand) -> tuple[bool, bool]:
    return gate.is_widened or not x.tensor.requires_grad, x.is_widened


def _run(operator: Callable[..., Any], tensors: list[Tensor], unsaved: Sequence[bool], **options: Any) -> Any:
    """Code may overwrite the leading tensors that it has left `unsaved` itself, and so those are copied."""
    if not (is_grad_enabled() and any(unsaved)):
        return operator(*tensors, **options)

    def run(*copies: Tensor | None) -> Any:
        leading = (own if copy is None else copy for own, copy in zip(tensors, copies, strict=False))
        return operator(*leading, *tensors[len(copies) :], **options)

    return saving_copies(None, run, [x if flag else None for x, flag in zip(tensors, unsaved, strict=False)])
