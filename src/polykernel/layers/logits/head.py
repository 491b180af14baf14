"""Whether a call of the head can be deferred."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from ..._compat.modes import function_modes
from ..._compat.modules import has_hooks, is_linear, own_parameters
from ..._compat.parallel import FSDP_MANAGED, is_zeros_linear
from ..._compat.subclasses import MISSING, unpatched_linear
from ...ops._context import autocast_dtype, runs_directly
from ...ops._shards import local, whole
from ...ops.loss import runs_in_chunks
from ...ops.projection.conditions import linear_is_torchs
from ...runtime import KERNEL_DTYPES
from ...runtime.program import PLAIN_TENSORS
from ..calls import count_fallback, is_dense, latest_fallbacks, replayed
from ..linears import call_layer
from .adapters import MakeTerm, unwrap
from .deferred import KIND, count_own_loss, defer
from .operands import Operands, end_watch
from .wrappers import LinearCall, with_copies, wrapped_call

NO_LABELS = "the call had no labels"
_TRACED = "a dispatch mode, torch.func or torch.jit.trace was in force"
_PATCHED = "a patch or a function mode stood in for torch's linear or cross_entropy"
_NOT_PLAIN = "the head was not a plain linear layer without hooks"
_UNCOVERED = "the head's input or weight was not a tensor that the kernel takes"
_CAPTURED = "a CUDA graph was being captured, whose replays must fill real logits"


class _Expected(threading.local):
    loss = False


_EXPECTED = _Expected()


@contextmanager
def loss_follows() -> Iterator[None]:
    """For a caller who keeps the labels, and makes a loss of the logits itself."""
    before, _EXPECTED.loss = _EXPECTED.loss, True
    try:
        yield
    finally:
        _EXPECTED.loss = before


def has_loss(labels: object) -> bool:
    return not is_compiling() and (labels is not None or _EXPECTED.loss)


def call_head(model: nn.Module, head: Any, labels: object, input: Any) -> Any:
    """`head(input)`, deferred if a loss is to follow and `head` is just `linear`, with any adapters."""
    if not has_loss(labels):
        count_fallback(model, KIND, NO_LABELS)
        return call_layer(head, input)
    layer, make_term, refusal = (head, None, None) if isinstance(head, nn.Linear) else unwrap(head)
    parameters: Any = own_parameters(layer) if isinstance(layer, nn.Linear) else {}
    if isinstance(layer, nn.Linear) and "weight" not in parameters and vars(layer).get(FSDP_MANAGED):
        # FSDP1's are views of a flat parameter.
        parameters = {
            name: vars(layer)[name] for name in ("weight", "bias") if name in vars(layer)
        } | parameters
    reason, call = _obstacle(model, input, parameters.get("weight")) or refusal, None
    # A parametrized weight is computed on each access.
    if not reason and "weight" in parameters and "bias" in parameters and is_linear(layer):
        is_plain = not has_hooks(layer) and type(parameters["weight"]) in PLAIN_TENSORS
        if is_plain and "forward" not in vars(layer):
            call = LinearCall((input, parameters["weight"], parameters["bias"]))
        elif make_term is None or (is_plain and parameters["weight"].device == input.device):
            call = wrapped_call(layer, input)
    if reason := replayed(head, KIND, reason or (None if call else _NOT_PLAIN)):
        count_own_loss(model, reason)
        return call_layer(head, input)
    if refusal:  # Only in a checkpoint's recomputation, which then raises that it saved other tensors.
        return head(input)
    call = call or LinearCall((input, layer.weight, layer.bias))
    return _logits(model, layer, call, make_term and (make_term, head))


def call_linear(model: nn.Module, labels: object, input: Any, weight: Any, bias: Any = None) -> Any:
    """`functional.linear(input, weight, bias)`, deferred if a loss is to follow."""
    if not has_loss(labels):
        count_fallback(model, KIND, NO_LABELS)
        return functional.linear(input, weight, bias)
    reason = _obstacle(model, input, weight)
    is_plain = type(weight) in PLAIN_TENSORS and (bias is None or type(bias) in PLAIN_TENSORS)
    if reason := replayed(model, "linear", reason or (None if is_plain else _UNCOVERED)):
        count_own_loss(model, reason)
        return functional.linear(input, weight, bias)
    return _logits(model, model, LinearCall((input, weight, bias)))


def _obstacle(model: nn.Module, input: Any, weight: object) -> str | None:
    """It also ends what the previous call has left: its reason in the report, and its watch."""
    latest_fallbacks(model).pop(KIND, None)
    end_watch(weight)
    if MISSING:
        return f"this version of torch lacks {MISSING[0]}"
    if not is_dense(input):
        return _UNCOVERED
    if not runs_directly(()):
        return _TRACED
    is_patched = getattr(functional.cross_entropy, "__globals__", None) is not vars(functional)
    if is_patched or not (functional.linear is unpatched_linear or is_zeros_linear(functional.linear)):
        return _PATCHED
    return _PATCHED if function_modes() and not linear_is_torchs() else None


def _logits(
    model: nn.Module, owner: nn.Module, call: LinearCall, adapted: tuple[MakeTerm, nn.Module] | None = None
) -> Any:
    """`adapted` is what makes an adapter's term, and the head that has it."""
    given = call.tensors
    if not call.copied and vars(owner).get(FSDP_MANAGED):
        call = with_copies(call)
    tensors, dtype = call.tensors, _linear_dtype(*call.tensors)
    parts = tensors if call.mesh is None else [local(tensor) for tensor in tensors]
    if dtype is None or not replayed(model, KIND, runs_directly(parts) and runs_in_chunks(*parts)):
        reason = _UNCOVERED
    else:
        reason = _CAPTURED if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing() else ""
    if dtype is None or reason:
        count_own_loss(model, reason)
        if adapted:
            return adapted[1](given[0])
        logits = functional.linear(*tensors) if call.mesh is None else whole(functional.linear(*tensors))
    else:
        term = adapted[0](*given) if adapted else None
        logits = defer(Operands(tensors, dtype, call.mesh, term, shares_weight=not call.copied), model)
    return logits if call.output_dtype is None else logits.to(call.output_dtype)


def _linear_dtype(input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """The dtype of the logits, or None for arguments that are left to `linear`, which may refuse them."""
    tensors = [input, weight] if bias is None else [input, weight, bias]
    if input.dim() < 2 or not all(is_dense(t) and t.dtype in KERNEL_DTYPES for t in tensors):
        return None
    if weight.shape[1:] != input.shape[-1:] or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    if any(tensor.device != input.device for tensor in tensors):
        return None
    return autocast_dtype(input) or (input.dtype if all(t.dtype == input.dtype for t in tensors) else None)
