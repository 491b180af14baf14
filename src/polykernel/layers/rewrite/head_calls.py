"""What a rewritten head calls when it runs, unless that is just `call_head`.

A head inside a submodule never sees the labels, so the model above announces that a loss is to follow.
"""

import threading
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from ..._compat.autograd import saved_tensors_hooks
from ..._compat.modules import children, has_hooks
from ...ops.projection.conditions import linear_is_torchs
from ..calls import count_fallback, is_dense, is_ordinary, latest_fallbacks
from ..logits import KIND, NO_LABELS, call_head, call_linear, count_own_loss, has_loss

# The name and class of each module on the way from a model to its head, without either of those.
Way = tuple[tuple[str, type[nn.Module]], ...]

_UNPLAIN = "the head's GEMM was patched, or its tensors were not plain ones"
_CURRENT = threading.local()
_UNREACHED = "a module around the head had a hook or a wrapper, or did not call it"


def gemm_head(is_torchs: Callable[[Any], bool]) -> Callable[..., Any]:
    def call(
        model: nn.Module, gemm: Any, labels: object, transpose: Any, input: Any, weight: Any, *bias: Any
    ) -> Any:
        """`gemm` is torch's `linear`, or else a matmul that takes `transpose(weight)`."""
        if not has_loss(labels):
            count_fallback(model, KIND, NO_LABELS)
        elif is_torchs(gemm) and linear_is_torchs() and is_dense(input) and _is_matrix(weight):
            return call_linear(model, labels, input, weight, *bias)
        else:
            count_own_loss(model, _UNPLAIN)
        return gemm(input, transpose(weight) if transpose else weight, *bias)

    return call


def _is_matrix(weight: Any) -> bool:
    return is_ordinary(weight) and weight.dim() == 2


def announcer(way: Way, head_name: str) -> Callable[..., Any]:
    def announce(model: nn.Module, callee: Any, labels: object) -> Any:
        """What to call in place of `callee`, the first module on the way."""
        if not has_loss(labels):
            count_fallback(model, KIND, NO_LABELS)
            return callee

        def call(*args: Any, **kwargs: Any) -> Any:
            latest_fallbacks(model)[KIND] = _UNREACHED  # Until the head is reached.
            before = getattr(_CURRENT, "loss", None)
            _CURRENT.loss = _plain_head(model, way, head_name), model, labels, saved_tensors_hooks(True)
            try:
                return callee(*args, **kwargs)
            finally:
                _CURRENT.loss = before
                if latest_fallbacks(model).get(KIND) == _UNREACHED:
                    count_own_loss(model, _UNREACHED)

        return call

    return announce


def call_inner_head(owner: nn.Module, head: Any, labels: object, input: Any) -> Any:
    """`call_head`, for the model that has announced a loss if there is one."""
    if labels is None and not is_compiling() and (loss := getattr(_CURRENT, "loss", None)) is not None:
        announced, model, announced_labels, saving_hooks = loss
        # A checkpoint that began since would be recomputed with no announcement, and save other tensors.
        if head is announced and saving_hooks == saved_tensors_hooks(True):
            return call_head(model, head, announced_labels, input)
    return call_head(owner, head, labels, input)


def _plain_head(model: Any, way: Way, head_name: str) -> object:
    """The head, unless something on the way could take its weights away before the loss is made."""
    for name, cls in way:
        model = children(model).get(name)
        if type(model) is not cls or has_hooks(model):
            return None
        forward, ours = vars(model).get("forward"), getattr(vars(model).get("_polykernel"), "function", None)
        if forward is not None and getattr(forward, "__func__", forward) is not ours:
            return None
    return children(model).get(head_name)
