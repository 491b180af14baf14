"""`functional.cross_entropy` of logits that have not been computed."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ... import ops
from ...ops._context import runs_directly
from ...ops._shards import is_distributed, whole
from ..built_in import is_dense
from .projection import Projection
from .steps import Step

_SIGNATURE = inspect.signature(functional.cross_entropy)
_POSITIONAL = ("input", "target", "weight", "size_average", "reduce")


def fused_loss(projection: Projection, step: Step, *args: Any, **kwargs: Any) -> Tensor | None:
    """The loss for these arguments of `cross_entropy`, or None if the fused loss does not cover them."""
    call = _SIGNATURE.bind(*args, **kwargs)
    call.apply_defaults()
    logits, target, weight, *legacy = (call.arguments.pop(name) for name in _POSITIONAL)
    if logits.dim() != 2 or any(value is not None for value in legacy) or not projection.is_untouched():
        return None
    if not is_dense(target) or target.dtype != torch.int64 or target.shape != logits.shape[:1]:
        return None
    if call.arguments["reduction"] not in ("mean", "sum", "none") or not runs_directly([target, weight]):
        return None
    input, linear_weight, bias = projection.tensors
    added, version = step.bias or (None, None)
    if added is not None and (added._version != version or is_distributed(linear_weight)):
        return None
    projection.assert_same_samples()
    # What was detached, or made under no_grad, must stay out of the graph.
    with (
        torch.set_grad_enabled(torch.is_grad_enabled() and logits.requires_grad),
        projection.without_autocast(),
    ):
        if added is not None:
            bias = added.flatten() if bias is None else bias + added.flatten()
        input, linear_weight, bias = projection.cast((step.rows_of(input), linear_weight, bias))
        result = ops.linear_cross_entropy(
            input,
            linear_weight,
            target,
            linear_bias=bias,
            weight=weight,
            logit_scale=step.inner * (step.outer or 1.0),
            softcap=step.outer,
            **call.arguments,
        )
        loss: Tensor = whole(result)
    # Autocast runs the loss in fp32.
    return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(logits.dtype)
