"""The loss of a head with an adapter's `Term`, for eager calls. The term joins each chunk's logits.

As in `linear`, a reduced loss makes its gradients in forward, and any other runs the loop again in backward.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..._compat.autograd import fast_apply
from .._context import needs_reference_backward, runs_directly
from .._gradients import pull_back, spread
from . import checks, reference
from .chunks import default_workspace, plan_loop
from .layout import Formula, Head, HeadNeeds, Tokens
from .linear import lacks_kernels, outweigh_logits, row_loss, scaled, total_weight, unwatched
from .loop import ChunkLoop, aligned, check_targets, kept_tokens, linear_into, widened
from .term import Term

WIDENED_SHARE = 3  # An fp32 copy of half-precision logits triples their room.


class _Call(NamedTuple):
    """The term's rows and `target` are those of the `kept` tokens, and the head's input has all."""

    input: Tensor
    linear_weight: Tensor
    bias: Tensor | None
    rows: Tensor
    columns: Tensor
    target: Tensor
    kept: Tensor | None
    class_weight: Tensor | None
    factor: Tensor | None
    """Of the sum of the losses, or None for each token's own."""

    @property
    def head(self) -> Head:
        return Head(self.input, self.linear_weight, self.bias)


def adapted_cross_entropy(
    head: Head, term: Term, target: Tensor, weight: Tensor | None, formula: Formula, reduction: str
) -> Tensor:
    """`cross_entropy(term.applied(linear(*head)), target)` in fp32, for flat tokens."""
    checks.check_linear(head, target, formula.ignore_index)
    checks.check_class_weight(weight, head.input, classes := head.linear_weight.shape[0])
    check_targets(target, classes, formula.ignore_index)
    weight = None if weight is None else weight.detach().float()
    factor = target.new_ones((), dtype=torch.float32) if reduction == "sum" else None
    if reduction == "mean":
        factor = total_weight(target, target != formula.ignore_index, weight).reciprocal().float()
    if (kept := kept_tokens(target, formula.ignore_index)) is None:
        tensors = *head, *term, aligned(target)
    else:
        tensors = *head, term.rows.index_select(0, kept), term.columns, target[kept]
    loss: Tensor = _apply_loss(*tensors, kept, weight, factor, formula, torch.is_grad_enabled())
    if kept is None or factor is not None:
        return loss
    return loss.new_zeros(target.shape).index_copy(0, kept, loss)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *tensors, formula, records = args
        call, needs = _Call(*tensors), [records and need for need in ctx.needs_input_grad[:5]]
        ctx.save_for_backward(*call)
        ctx.set_materialize_grads(False)
        ctx.formula, ctx.falls_back = formula, lacks_kernels(call.input)
        # fp16 gradients must wait for the loss scale. And until backward, hold no more than eager's logits.
        waits = call.factor is None or call.input.dtype == torch.float16
        waits = waits or outweigh_logits(call.head, HeadNeeds(*needs[:3]))
        loop = _AdaptedLoop(
            call, formula, call.factor, [need and not waits for need in needs], ctx.falls_back
        )
        gradients = loop.gradients()
        ctx.ahead = None if waits else gradients
        return loop.losses if call.factor is None else (widened(loop.losses).sum() * call.factor).float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        # They are handed on once. Autograd adopts a gradient that nobody else holds, and copies others.
        gradients, ctx.ahead, needs = ctx.ahead, None, ctx.needs_input_grad[:5]
        if grad is None:  # It went through the logits.
            return (None,) * len(ctx.needs_input_grad)
        call, grad = _Call(*ctx.saved_tensors), grad.to_dense()
        d_losses = grad if call.factor is None else grad * call.factor
        if needs_reference_backward([grad]):
            gradients = _by_reference(call, ctx.formula, d_losses, needs)
        elif gradients is None:
            call = call._replace(linear_weight=unwatched(call.head).linear_weight)
            falls_back = ctx.falls_back or not runs_directly([grad])
            gradients = _AdaptedLoop(call, ctx.formula, d_losses, needs, falls_back).gradients()
        else:
            gradients = [each if each is None else scaled(each, grad, ctx.falls_back) for each in gradients]
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(needs))


_apply_loss = fast_apply(_Loss)


class _AdaptedLoop(ChunkLoop):
    """`needs` are for the head's three tensors and the term's two."""

    def __init__(
        self, call: _Call, formula: Formula, d_losses: Tensor | None, needs: Sequence[bool], falls_back: bool
    ) -> None:
        x, term, count = call.input, Term(call.rows, call.columns), len(call.target)
        # What a wider adapter holds could vanish in fp16. bf16 has the range.
        is_wider = x.dtype == torch.float16 and term.rows.dtype != x.dtype
        dtype = torch.float32 if is_wider else x.dtype
        self._term = term if term.replaces else Term(term.rows.to(dtype), term.columns.to(dtype))
        self._all_needs, self.losses = needs, x.new_empty(count, dtype=torch.float32)
        self._d_rows = term.rows.new_empty(term.rows.shape if needs[3] else 0)
        self._d_columns = x.new_zeros(term.columns.shape if needs[4] else 0, dtype=torch.float32)
        workspace = default_workspace(call.head, falls_back) // (WIDENED_SHARE if is_wider else 1)
        head_needs, shape = HeadNeeds(*needs[:3]), call.linear_weight.shape
        gathers = call.kept is not None
        chunks = plan_loop(
            shape, x.element_size(), workspace, head_needs, falls_back, None, count, gathers=gathers
        )
        tokens = Tokens(call.target, d_losses if any(needs) else None, losses=self.losses)
        loss = row_loss(call.class_weight, formula, workspace, falls_back)
        super().__init__(call.head, tokens, call.kept, head_needs, chunks, loss)

    def gradients(self) -> list[Tensor | None]:
        made = *self.run(), self._d_rows, self._d_columns
        return [each if need else None for each, need in zip(made, self._all_needs, strict=True)]

    def _logits_and_loss(
        self, part: slice, inputs: Tensor, tokens: Tokens[Tensor], logits: Tensor, scratch: Tensor
    ) -> None:
        linear_into(logits, self.head._replace(input=inputs))
        term = self._term._replace(rows=self._term.rows[part])
        if term.replaces:
            logits.index_copy_(1, term.columns, term.rows)
        elif term.rows.dtype == logits.dtype:
            logits.addmm_(term.rows, term.columns.T)
        else:
            logits += term.rows @ term.columns.T
        padding = self._chunks.stride - logits.shape[1]
        assert self._row_loss is not None
        self._row_loss(logits, logits if any(self._all_needs) else None, padding, tokens)
        if not any(self._all_needs):
            return
        d_rows, d_columns = term.gradients(logits, *self._all_needs[3:])
        if d_rows is not None:
            self._d_rows[part] = d_rows
        if d_columns is not None:
            self._d_columns += d_columns
        if term.replaces:
            logits.index_fill_(1, term.columns, 0)


def _by_reference(
    call: _Call, formula: Formula, d_losses: Tensor, needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    def losses(x: Tensor, weight: Tensor, bias: Tensor | None, *term: Tensor) -> Sequence[Tensor]:
        logits = functional.linear(x if call.kept is None else x[call.kept], weight, bias)
        return reference.token_losses(Term(*term).applied(logits), call.target, call.class_weight, formula)

    return spread(pull_back(losses, call[:5], needs, d_losses.expand(call.target.shape)), needs)
