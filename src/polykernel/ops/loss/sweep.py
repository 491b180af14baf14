"""The head and its loss, a chunk of tokens at a time.

A chunk's logits go into one reused buffer. The row kernel measures them and overwrites them with their
gradient, which two more products then turn into the input's and the weight's. Where it can, `Fold`
does without that pass over the logits.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.cpu.calls import prefer_huge_pages
from .._context import runs_directly
from .chunks import plan_chunks
from .fold import Fold, product_for
from .layout import Formula
from .reduction import Tokens, empty_tokens
from .rows import run_rows


class Head(NamedTuple):
    """The arguments of `functional.linear`, with an input of two dimensions."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None


class Settings(NamedTuple):
    has_squares: bool
    has_entropies: bool
    predicts: bool
    workspace_bytes: int


def empty_gradients(head: Head, needs: Sequence[bool]) -> list[Tensor]:
    """One for each of the head's tensors. One that is not needed has no elements."""
    x, weight, _ = head
    return [
        x.new_empty(x.shape if needs[0] else 0),
        torch.empty_like(weight) if needs[1] else x.new_empty(0),
        x.new_empty(weight.shape[0] if needs[2] else 0),
    ]


def sweep(
    head: Head,
    target: Tensor,
    class_weight: Tensor | None,
    kept: Tensor | None,
    formula: Formula,
    settings: Settings,
    upstream: Sequence[Tensor | None] = (None, None, None),
    needs: Sequence[bool] = (False, False, False),
) -> tuple[Tokens, list[Tensor]]:
    """Every token's results, and the gradients in `needs` for the `upstream` gradients of those results.

    With `kept`, from `kept_tokens`, only those tokens are multiplied.
    """
    x, weight, bias = head
    if kept is not None:
        target = target[kept]
        upstream = [grad[kept] if grad is not None and grad.dim() else grad for grad in upstream]
    count, (classes, hidden) = target.shape[0], weight.shape
    row_bytes = hidden * x.element_size()
    plan = partial(
        plan_chunks,
        tokens=count,
        hidden=hidden,
        classes=classes,
        itemsize=x.element_size(),
        workspace=settings.workspace_bytes,
        sums_weight=needs[1],
    )
    # Gathered or scaled inputs wait in the last rows of the input's gradient, which no chunk has reached yet.
    # Gathered results then move through the logits' buffer on their way to their rows.
    has_room, fold = needs[0] and classes >= hidden, None
    copies = kept is not None and not has_room
    chunks = plan(extra=copies * row_bytes)
    if bias is None and not any(settings[:3]) and (product := product_for(x, weight, formula)):
        scales = copies or (needs[1] and not needs[0])
        folded = plan(extra=scales * row_bytes + Fold.token_bytes(product, classes))
        if Fold.pays(product, folded.tokens, classes):
            copies, chunks = scales, folded
            fold = Fold(product, weight, class_weight, formula, count, chunks, any(needs))
    tokens, sums = empty_tokens(x, count, *settings[:3]), _Gradients(head, needs, kept, chunks.group)
    buffer = prefer_huge_pages(x.new_empty(chunks.tokens, chunks.stride))
    spare = x.new_empty(chunks.tokens if copies else 0, hidden)
    for start in range(0, count, chunks.tokens):
        size = min(chunks.tokens, count - start)
        part, logits = slice(start, start + size), buffer[:size, :classes]
        room = spare[:size] if copies else sums.d_input[part if kept is None else slice(-size, None)]
        inputs = x[part] if kept is None else torch.index_select(x, 0, kept[part], out=room)
        incoming = [grad[part] if grad is not None and grad.dim() else grad for grad in upstream]
        if fold is not None:
            scaled = room if needs[1] else None
            fold.measure(part, inputs, target[part], logits, tokens.losses[part], incoming[0], scaled)
            inputs = room
        else:
            if bias is None:
                torch.mm(inputs, weight.T, out=logits)
            else:
                torch.addmm(bias, inputs, weight.T, out=logits)
            run_rows(
                logits,
                target[part],
                class_weight,
                formula,
                measured=tokens if size == count else Tokens(*(field[part] for field in tokens)),
                upstream=incoming,
                gradient=logits if any(needs) else None,
                padding=chunks.stride - classes,
            )
        sums.add(inputs, logits)
        if needs[0]:
            torch.mm(logits, weight, out=room)
            if fold is not None:
                fold.finish_input(part, target[part], room)
            if kept is not None and not copies:
                results = buffer.view(-1)[: room.numel()].view_as(room).copy_(room)
                room.zero_()
                sums.d_input.index_copy_(0, kept[part], results)
            elif kept is not None:
                sums.d_input.index_copy_(0, kept[part], room)
    gradients = sums.finish()
    if fold is not None and needs[1]:
        fold.finish_weight(x, kept, target, gradients[1])
    return tokens if kept is None else _scattered(tokens, kept, x.shape[0], settings), gradients


class _Gradients:
    """The head's gradients. The parameters' are summed here, over the chunks."""

    def __init__(self, head: Head, needs: Sequence[bool], kept: Tensor | None, group: int | None) -> None:
        self._needs_weight, self._group = needs[1], group
        self.d_input, self._d_weight, self._d_bias = map(prefer_huge_pages, empty_gradients(head, needs))
        if needs[0] and kept is not None:
            self.d_input.zero_()
        self._bias_sum = torch.zeros_like(self._d_bias, dtype=torch.float32) if needs[2] else None
        self._weight_sum = torch.zeros_like(self._d_weight, dtype=torch.float32) if group else None
        self._pending = 0  # Chunks in `_d_weight`.

    def add(self, inputs: Tensor, d_logits: Tensor) -> None:
        if self._needs_weight:
            self._d_weight.addmm_(d_logits.T, inputs, beta=1 if self._pending else 0)
            self._pending += 1
            if self._weight_sum is not None and self._pending == self._group:
                self._weight_sum += self._d_weight
                self._pending = 0
        if self._bias_sum is not None:
            self._bias_sum += d_logits.sum(0)

    def finish(self) -> list[Tensor]:
        if self._weight_sum is not None:
            self._d_weight.copy_(self._weight_sum.add_(self._d_weight) if self._pending else self._weight_sum)
        elif not self._pending:
            self._d_weight.zero_()
        if self._bias_sum is not None:
            self._d_bias.copy_(self._bias_sum)
        return [self.d_input, self._d_weight, self._d_bias]


def kept_tokens(target: Tensor, ignore_index: int) -> Tensor | None:
    """The places of the tokens that count, which waits for the device. None if all do, or in a graph."""
    if not runs_directly([target]) or target.is_meta:
        return None
    capturing = getattr(torch.get_device_module(target.device), "is_current_stream_capturing", None)
    if capturing is not None and capturing():
        return None
    kept = (target != ignore_index).nonzero().squeeze(1)
    return kept if kept.shape != target.shape else None


def _scattered(tokens: Tokens, kept: Tensor, count: int, settings: Settings) -> Tokens:
    whole = empty_tokens(kept, count, *settings[:3])
    for field, values, ignored in zip(whole, tokens, (0, 0, 0, -1), strict=True):
        if field.numel():
            field.fill_(ignored).index_copy_(0, kept, values)
    return whole
