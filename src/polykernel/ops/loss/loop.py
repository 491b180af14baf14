"""The one loop over chunks of tokens.

A GEMM writes a chunk's logits into a reused buffer. The row loss reads them and overwrites them with their
gradient, which two more GEMMs turn into the input's and the weight's. Tokens that are not `kept`, since their
target is the ignored index, take part in none of them.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..._compat.tensors import assert_on_device
from ...runtime.plan import VECTOR_BYTES
from .._context import may_wait, prefer_huge_pages
from .._gemm import addmm_, mm_into
from .chunks import Chunks
from .layout import Head, HeadNeeds, Outputs, RowLoss, Tokens

IGNORED = -100

Gradients = tuple[Tensor, Tensor, Tensor]


class ChunkLoop:
    """`tokens` are those at the indices `kept`, or all. A `part` is a range of them."""

    def __init__(
        self,
        head: Head,
        tokens: Tokens[Tensor],
        kept: Tensor | None,
        needs: HeadNeeds,
        chunks: Chunks,
        row_loss: RowLoss | None,
    ) -> None:
        self.head, self.kept, self.count = head, kept, tokens.target.shape[0]
        self._tokens, self._needs, self._chunks, self._row_loss = tokens, needs, chunks, row_loss
        x = head.input
        self._buffer = prefer_huge_pages(x.new_empty(chunks.tokens, chunks.stride))
        self._d_input = prefer_huge_pages(x.new_empty(x.shape if needs.needs_input else 0))
        if kept is not None:
            self._d_input.zero_()
        self._spare = x.new_empty(chunks.tokens, x.shape[1]) if chunks.copies else None

    @property
    def has_one_chunk(self) -> bool:
        """Then the outputs are complete after `start`, and `finish` may wait for backward."""
        return self.count <= self._chunks.tokens

    def run(self) -> Gradients:
        self.start()
        return self.finish()

    def start(self) -> None:
        """The first chunk's forward."""
        if self.count:
            self._forward(slice(0, min(self._chunks.tokens, self.count)))

    def finish(self) -> Gradients:
        """All the rest. A gradient that is not needed has no elements."""
        size, sums = self._chunks.tokens, _ParameterGradients(self.head, self._needs, self._chunks.group)
        for start in range(0, self.count, size):
            part = slice(start, min(start + size, self.count))
            if start:
                self._forward(part)
            self._backward(part, sums)
        return self._d_input, *sums.finish()

    def _views(self, part: slice) -> tuple[Tensor, Tensor]:
        """A part's logits, and the scratch for its gathered or scaled inputs and then for their gradient.

        If it can be, that is in rows of the input's gradient that no chunk has reached yet.
        """
        size = part.stop - part.start
        logits = self._buffer[:size, : self.head.linear_weight.shape[0]]
        if self._spare is not None:
            return logits, self._spare[:size]
        return logits, self._d_input[slice(-size, None) if part.start and self.kept is not None else part]

    def _forward(self, part: slice) -> None:
        x, (logits, scratch) = self.head.input, self._views(part)
        inputs = x[part] if self.kept is None else torch.index_select(x, 0, self.kept[part], out=scratch)
        tokens = self._tokens if self.has_one_chunk else select(self._tokens, part)
        self._logits_and_loss(part, inputs, tokens, logits, scratch)

    def _logits_and_loss(
        self, part: slice, inputs: Tensor, tokens: Tokens[Tensor], logits: Tensor, scratch: Tensor
    ) -> None:
        linear_into(logits, self.head._replace(input=inputs))
        padding = self._chunks.stride - logits.shape[1]
        assert self._row_loss is not None
        self._row_loss(logits, logits if any(self._needs) else None, padding, tokens)

    def _backward(self, part: slice, sums: "_ParameterGradients") -> None:
        d_logits, scratch = self._views(part)
        is_copied = self.kept is not None or self._chunks.tile is not None
        sums.add(scratch if is_copied else self.head.input[part], d_logits)
        if not self._needs.needs_input:
            return
        d_inputs = self._input_gradient(part, d_logits, scratch)
        if self.kept is None:
            return
        if self._spare is None:  # On the way to their own rows, they pass through the logits' buffer.
            d_inputs = self._buffer.view(-1)[: scratch.numel()].view_as(scratch).copy_(scratch)
            scratch.zero_()
        self._d_input.index_copy_(0, self.kept[part], d_inputs)

    def _input_gradient(self, part: slice, d_logits: Tensor, out: Tensor) -> Tensor:
        weight = self.head.linear_weight  # On a GPU, a warm step is spared the way through `_gemm`.
        return mm_into(out, d_logits, weight) if out.is_cpu else torch.mm(d_logits, weight, out=out)


class _ParameterGradients:
    """The weight's and the bias's, summed over the chunks. `group` is that of `Chunks`."""

    def __init__(self, head: Head, needs: HeadNeeds, group: int | None) -> None:
        (x, weight, _), (_, self._needs_weight, needs_bias), self._group = head, needs, group
        self._d_weight = prefer_huge_pages(torch.empty_like(weight)) if self._needs_weight else x.new_empty(0)
        self._d_bias = x.new_empty(weight.shape[0] if needs_bias else 0)
        self._bias_sum = torch.zeros_like(self._d_bias, dtype=torch.float32) if needs_bias else None
        self._weight_sum = torch.zeros_like(self._d_weight, dtype=torch.float32) if group else None
        self._pending = 0  # Chunks in `_d_weight`.

    def add(self, inputs: Tensor, d_logits: Tensor) -> None:
        if self._needs_weight:
            add_product = addmm_ if inputs.is_cpu else Tensor.addmm_
            add_product(self._d_weight, d_logits.T, inputs, beta=1 if self._pending else 0)
            self._pending += 1
            if self._weight_sum is not None and self._pending == self._group:
                self._weight_sum += self._d_weight
                self._pending = 0
        if self._bias_sum is not None:
            self._bias_sum += d_logits.sum(0)

    def finish(self) -> tuple[Tensor, Tensor]:
        if self._weight_sum is not None:
            self._d_weight.copy_(self._weight_sum.add_(self._d_weight) if self._pending else self._weight_sum)
        elif not self._pending:
            self._d_weight.zero_()
        if self._bias_sum is not None:
            self._d_bias.copy_(self._bias_sum)
        return self._d_weight, self._d_bias


def linear_into(logits: Tensor, head: Head) -> None:
    mm_into(logits, head.input, head.linear_weight.T, head.bias)


class AsyncCount:
    """Of a mask. What is queued before `wait` keeps the device busy during it."""

    def __init__(self, mask: Tensor) -> None:
        self.on_device = mask.sum()
        self._copy, self._copied = self.on_device.to("cpu", non_blocking=True), None
        if not mask.is_cpu:
            self._copied = torch.get_device_module(mask.device).current_stream(mask.device).record_event()

    def wait(self) -> int:
        if self._copied is not None and not self._copied.query():
            self._copied.synchronize()
        return int(self._copy)


class _Known(threading.local):
    bound: AsyncCount | None = None


KNOWN = _Known()


@contextmanager
def at_most(bound: AsyncCount) -> Iterator[None]:
    """For a caller who knows that no loss inside has more targets other than `IGNORED`."""
    before, KNOWN.bound = KNOWN.bound, bound
    try:
        yield
    finally:
        KNOWN.bound = before


def kept_first(is_kept: Tensor) -> Tensor:
    """The indices of all tokens, with those that count first."""
    return is_kept.view(torch.uint8).argsort(stable=True, descending=True)


def kept_tokens(target: Tensor, ignore_index: int) -> Tensor | None:
    """The indices of the tokens that count, and maybe of a few others. None stands for all."""
    if not may_wait(target):
        return None
    if KNOWN.bound is None or ignore_index != IGNORED:
        kept = (target != ignore_index).nonzero().squeeze(1)
        return kept if kept.shape != target.shape else None
    if (count := KNOWN.bound.wait()) >= len(target):
        return None
    order = kept_first(is_kept := target != ignore_index)
    first_left_out = order[count : count + 1]  # An index with no dimensions would be read on the host.
    assert_on_device(~is_kept[first_left_out], "the loss has more targets than its model had labels")
    return order[:count]


def check_targets(target: Tensor, classes: int, ignore_index: int) -> None:
    """Elsewhere than on the CPU, the kernels assert."""
    if target.is_cpu and (wrong := (target != target.clamp(0, classes - 1)) & (target != ignore_index)).any():
        raise IndexError(
            f"Target {target[wrong][0].item()} is out of bounds: there are {classes} classes, "
            f"and ignore_index is {ignore_index}"
        )


def aligned(target: Tensor) -> Tensor:
    """One row's shifted labels are a view at an odd address, for which Triton would compile again."""
    return target.clone() if target.storage_offset() * target.element_size() % VECTOR_BYTES else target


def widened(values: Tensor) -> Tensor:
    """In float64 where the device is sure to have it, so that a reduced loss is rounded only once."""
    return values.to(torch.float64 if values.is_cpu or values.is_cuda else torch.float32)


def select(tokens: Tokens[Tensor], index: slice | Tensor) -> Tokens[Tensor]:
    return Tokens._make([field[index] if field is not None and field.dim() else field for field in tokens])


def empty_outputs(
    like: Tensor, count: int, has_squares: bool, has_entropies: bool, predicts: bool
) -> Outputs:
    return Outputs(
        like.new_empty(count, dtype=torch.float32),
        like.new_empty(count if has_squares else 0, dtype=torch.float32),
        like.new_empty(count if has_entropies else 0, dtype=torch.float32),
        like.new_empty(count if predicts else 0, dtype=torch.int64),
    )


def with_outputs(tokens: Tokens[Tensor], outputs: Outputs) -> Tokens[Tensor]:
    return tokens._replace(**{name: field for name, field in outputs._asdict().items() if field.numel()})
