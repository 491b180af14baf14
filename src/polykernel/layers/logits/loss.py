"""`functional.cross_entropy` of logits that have not been computed."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ... import ops
from ..._compat.autograd import fast_apply, not_compiled
from ..._compat.modes import in_compiled_autograd
from ..._compat.subclasses import after_backward, without_autocast
from ...ops._checks import as_python
from ...ops._context import runs_directly
from ...ops._shards import whole
from ...ops.loss.adapted import adapted_cross_entropy
from ...ops.loss.layout import Formula, Head
from ...ops.loss.term import Term
from ..calls import is_dense, replayed


def fused_loss(
    input: Any,
    target: Any,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **unknown: object,
) -> Tensor | None:
    """The loss of the deferred logits `input`, or None if the fused loss does not cover these arguments."""
    call, step, operands = input.call, input.step, input.call.operands
    if operands is None or input.dim() != 2 or size_average is not None or reduce is not None or unknown:
        return None
    if not is_dense(target) or target.dtype != torch.int64 or target.shape != input.shape[:1]:
        return None
    if type(ignore_index) is not int or type(label_smoothing) is not float:
        ignore_index, label_smoothing = as_python(ignore_index), as_python(label_smoothing)
        if type(ignore_index) is not int or type(label_smoothing) not in (int, float):
            return None
    if not 0 <= label_smoothing <= 1 or reduction not in ("mean", "sum", "none"):
        return None
    if not replayed(None, "cross_entropy", runs_directly([target, weight])):
        return None
    is_sharded = operands.mesh is not None
    if step.bias is not None and (step.bias.is_stale() or is_sharded):
        return None
    options: Any = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    watch = call.stop_watch()
    try:
        # What was detached, or made under no_grad, must stay out of the graph.
        records = torch.is_grad_enabled() and input.requires_grad
        with torch.set_grad_enabled(records), without_autocast(), operands.for_loss() as (x, head, bias):
            term = operands.term and operands.term._replace(rows=step.rows_of(operands.term.rows))
            if step.bias is not None:
                added = step.bias.as_added().flatten()
                bias = (added if bias is None else bias + added).to(operands.dtype)
                term = term and term.before_bias(added)
            x, scale = step.rows_of(x), step.inner * (step.outer or 1.0)
            if term is None:
                given = {"linear_bias": bias, "weight": weight, "logit_scale": scale, "softcap": step.outer}
                loss: Tensor = ops.linear_cross_entropy(x, head, target, **given, **options)
            else:
                formula = Formula(ignore_index, float(label_smoothing), scale, step.outer or 0.0)
                loss = adapted_cross_entropy(Head(x, head, bias), term, target, weight, formula, reduction)
            loss = whole(loss) if is_sharded else loss
            if loss.requires_grad:
                recompute = partial(_through_logits, step.inner, step.outer, input.dtype, options)
                tensors = x, head, bias, target, weight, *(term or ())
                loss = _apply_fused_loss(loss, input, recompute, is_sharded, tensors)
    finally:
        if watch is not None:
            watch.start()
    # Autocast runs the loss in fp32.
    return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(input.dtype)


class _FusedLoss(torch.autograd.Function):
    """The loss as a function of the logits too. Its gradient passes through them only if that is observed."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, logits: Any, recompute: Any, is_sharded: bool, tensors: Any
    ) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.call, ctx.observers, ctx.recompute = weakref.ref(logits.call), logits.call.observers, recompute
        ctx.is_sharded = is_sharded
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if in_compiled_autograd():
            return _compiled_backward(ctx, grad)
        is_observed = bool(ctx.observers)
        if (call := ctx.call()) is not None:
            # An optimizer's step is next. By then the activations are freed, so a copy costs least.
            after_backward(call.release_if_alive)
            is_observed = is_observed or any(logits.retains_grad for logits in call.living())
        if grad is None or not is_observed:
            return grad, None, None, None, None
        # DTensor's autograd functions cannot take a missing gradient.
        return torch.zeros_like(grad) if ctx.is_sharded else None, _d_logits(ctx, grad), None, None, None


_apply_fused_loss = fast_apply(_FusedLoss)


@not_compiled
def _compiled_backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    """Both ways to the head's input get a gradient, so the real one takes the way through the logits."""
    if (call := ctx.call()) is not None:
        call.release_weight()
    if grad is None:
        return (None,) * 5
    return torch.zeros_like(grad), _d_logits(ctx, grad), None, None, None


def _d_logits(ctx: Any, grad: Tensor) -> Tensor:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), without_autocast():
        logits, loss = ctx.recompute(*ctx.saved_tensors)
        d_logits: Tensor = torch.autograd.grad(loss, logits, grad, create_graph=create_graph)[0]
    return d_logits


def _through_logits(
    inner: float, outer: float | None, dtype: torch.dtype, options: dict[str, Any], *tensors: Any
) -> tuple[Tensor, Tensor]:
    """Real logits, and their loss."""
    x, head, bias, target, weight, *term = tensors
    logits = whole(functional.linear(x, head, bias))
    logits = (Term(*term).applied(logits) if term else logits).to(dtype)
    logits = logits if inner == 1 else logits * inner
    logits = logits if outer is None else logits.tanh() * outer
    return logits, ops.cross_entropy(logits, target, weight, **options)
