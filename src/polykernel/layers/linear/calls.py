"""Running linear layers with adapters or quantised weights: alone, side by side, or as a gated MLP."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from sys import maxsize
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..._compat.autograd import saved_tensors_hooks
from ..._compat.modes import in_func_transform
from ..._compat.modules import forward_of
from ..._compat.unused_outputs import has_gradient_hooks
from ...ops.activation.gating import Gating
from ...ops.lora import dropout_mask
from ...ops.projection.core import Group
from ...ops.projection.grouped import project_group
from ...ops.projection.grouped_mlp import Mlp, can_fuse, run_mlp
from ..calls import count_call, count_fallback, replayed_lazily
from ..overwritten import saving_copies
from . import fp8
from .groups import (
    KIND,
    NO_ADAPTER,
    NOT_READY,
    TRACED,
    Call,
    call_of,
    is_adapted,
    why_no_gain,
    why_not_inlined,
)
from .peft import WATCHED, has_dropout

_ARGUMENTS = "it was called with other arguments than its input"


def keeps_inputs(parent: nn.Module) -> bool:
    """Whether its forward is known to leave a linear layer's input as it is until backward.

    transformers' models can train their weights, which needs that. With adapters only a cast copy is saved.
    """
    return str(forward_of(type(parent)).__module__).startswith("transformers.models.")


def fused(forward: Callable[..., Any], *, input_is_kept: bool) -> Callable[..., Any]:
    """The forward of one such layer."""

    def linear(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            count_fallback(self, KIND, "compiled")
            return forward(self, *args, **kwargs)
        if kwargs or len(args) != 1:
            call: Call | str = _ARGUMENTS
        elif fp8.has_few_tokens((self,), x := args[0]):
            count_fallback(self, fp8.KIND, fp8.FEW_TOKENS)
            return forward(self, x)
        else:
            call = replayed_lazily(self, KIND, _own_call, self, x)
        if isinstance(call, Call):
            _count((self,), call.group, x)
            return _outputs(call, x, input_is_kept)[0]
        count_fallback(self, KIND, call)
        if fp8.is_fp8(self):
            count_fallback(self, fp8.KIND, call)
        may_pass = call in (TRACED, WATCHED, NOT_READY) and type(x) is Tensor and not in_func_transform()
        with _OurDropout() if may_pass and has_dropout(self) else nullcontext():
            return forward(self, *args, **kwargs)

    return linear


def _own_call(layer: nn.Module, x: Any) -> Call | str:
    if isinstance(call := why_not_inlined(x) or call_of((layer,), x, is_inside=True), str):
        return call
    if (reason := why_no_gain(call.group, x)) is NO_ADAPTER and fp8.is_fp8(layer):
        reason = fp8.why_not_fp8(call.group, x.shape[:-1].numel())
    return reason or call


class _OurDropout(TorchFunctionMode):
    """Only one pass of a reentrant checkpoint may fall back, as under a hook, and both must drop alike."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not functional.dropout or not (kwargs["training"] and 0 < kwargs["p"] < 1):
            return func(*args, **kwargs)
        x, dropout = args[0], kwargs["p"]
        return x * dropout_mask(x, x.shape, dropout) / (1 - dropout)


def _outputs(call: Call, x: Tensor, input_is_kept: bool) -> Sequence[Tensor]:
    group, dtype = call
    if x.dtype is not group.dtype:
        outputs = project_group(group, x.to(group.dtype))
    elif input_is_kept or not group.members:  # With no adapters, it saves `x` only where torch would.
        outputs = project_group(group, x)
    else:
        outputs = _saving_a_copy([group], partial(project_group, group), x)
    return outputs if dtype is group.dtype else [output.to(dtype) for output in outputs]


def _saving_a_copy(groups: Sequence[Group], function: Callable[[Tensor], Any], x: Tensor) -> Any:
    for group in groups if is_grad_enabled() and not saved_tensors_hooks(False) else ():
        group.note_versions()  # Under the hooks that make the copy, the node would not.
    return saving_copies(None, function, (x,))


def _count(layers: Sequence[Any], group: Group, x: Tensor, tile: int = 0) -> None:
    reason = fp8.why_not_fp8(group, min(x.shape[:-1].numel(), tile or maxsize))
    for layer in layers:
        if type(layer) is not nn.Linear:
            count_call(layer, KIND)
        if (owner := fp8.owner_of(layer)) is None:
            continue
        if reason:
            count_fallback(owner, fp8.KIND, reason)
        else:
            count_call(owner, fp8.KIND)


def project_adapted(
    module: nn.Module, layers: Sequence[Any], x: Any, keeps_order: Callable[[], bool] | None
) -> Sequence[Tensor] | None:
    """The outputs of submodules on one input, or None if they have to be called.

    With `keeps_order`, their calls have moved past others, and it tells whether that changes nothing.
    """
    if (call := replayed_lazily(layers[0], "shared", _shared_call, layers, x, keeps_order)) is None:
        return None
    _count(layers, call.group, x)
    return _outputs(call, x, keeps_inputs(module))


def _shared_call(layers: Sequence[Any], x: Any, keeps_order: Callable[[], bool] | None) -> Call | None:
    if fp8.has_few_tokens(layers, x) or why_not_inlined(x):
        return None
    if isinstance(call := call_of(layers, x), str) or why_no_gain(call.group, x):
        return None
    # From a leaf, each output could have a backward of its own, which one node would not allow.
    # And that node reaches the parameters of an unused output too, whose hooks would get None.
    if x.is_leaf or has_gradient_hooks(call.group.variables):
        return None
    return call if keeps_order is None or (not call.group.has_dropout and keeps_order()) else None


def mlp_of(layers: Sequence[Any], x: Any, gating: Gating, tile: int) -> tuple[Mlp, Any] | None:
    """Of the gate, up and down on `x`, and its result's dtype. Plain layers gain only from tiles."""
    if not tile and (not any(map(is_adapted, layers)) or fp8.has_few_tokens(layers, x)):
        return None
    if why_not_inlined(x):
        return None
    if isinstance(first := call_of(layers[:2], x), str):
        return None
    like_product = x.as_strided((1, first.group.layers[0].weight.shape[0]), (0, 0))
    if isinstance(last := call_of(layers[2:], like_product), str):
        return None
    (gate, up), (down,), dtypes = first.group.layers, last.group.layers, (first.group.dtype, first[1])
    if dtypes != (last.group.dtype, last[1]) or not gate.weight.shape[0] == up.weight.shape[0] > 0:
        return None
    if down.weight.shape[1] != up.weight.shape[0]:
        return None
    if not (tile or _saves_memory(layers)) and why_no_gain(first.group, x) and why_no_gain(last.group, x):
        return None
    return Mlp(first.group, gating, last.group, tile, can_fuse(first.group, last.group)), last.result_dtype


def _saves_memory(layers: Sequence[Any]) -> bool:
    """The fusions of plain layers pass over those marked for FP8, even in a call that is in another dtype."""
    return is_grad_enabled() and type(layers[-1]) is nn.Linear and layers[-1].weight.requires_grad


def run_whole_mlp(module: nn.Module, layers: Sequence[Any], x: Tensor, mlp: Mlp, dtype: Any) -> Tensor:
    _count(layers[:2], mlp.groups[0], x, mlp.tile)
    _count(layers[2:], mlp.last, x, mlp.tile)
    if x.dtype is not mlp.last.dtype:
        output = run_mlp(mlp, x.to(mlp.last.dtype))
    elif keeps_inputs(module) or mlp.groups[0].trains_weights:
        output = run_mlp(mlp, x)
    else:
        output = _saving_a_copy(mlp.groups, partial(run_mlp, mlp), x)
    return output if dtype is output.dtype else output.to(dtype)


def project_gated_adapted(layer: nn.Module, gating: Gating, tensors: Sequence[Tensor]) -> Tensor | None:
    """`layer(gating(*tensors))`, or None if it has to be called."""
    if (call := replayed_lazily(layer, "gated", _gated_call, layer, tensors)) is None:
        return None
    _count((layer,), call.group, tensors[0])
    return run_mlp(Mlp(None, gating, call.group), *tensors)


def _gated_call(layer: nn.Module, tensors: Sequence[Tensor]) -> Call | None:
    if fp8.has_few_tokens((layer,), x := tensors[0]):
        return None
    if any(map(why_not_inlined, tensors)) or not x.is_contiguous() or not is_grad_enabled():
        return None
    if isinstance(call := call_of((layer,), x), str):
        return None
    if why_no_gain(call.group, x) and not _saves_memory((layer,)):
        return None
    return call if call.group.dtype is call.result_dtype is x.dtype else None
