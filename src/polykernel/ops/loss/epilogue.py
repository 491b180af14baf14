"""The softmax as the epilogue of the head's first GEMM, so that no pass over the logits remains.

That GEMM writes `E = exp(logit - pivot)` and each tile's sum. A token's pivot is its target's logit, or its
largest if that would overflow. The logits' gradient is then `factor * E` away from the target, with one
factor for each token, which can scale the other two GEMMs' narrow sides instead.

The target's own term dominates, and a scaled input would round it. So for the first token of each class it
is left out of `E` and added afterwards, as that token's `remainder`. Later tokens of the class keep theirs in
`E`: a frequent class's terms cancel, which only the GEMM's fp32 sum does exactly.
"""

import torch
from torch import Tensor

from .chunks import Chunks
from .layout import Formula, Head, HeadNeeds, Tokens
from .loop import AsyncCount, ChunkLoop, Gradients, select


class EpilogueLoop(ChunkLoop):
    """With a `pending` count, all tokens are kept until that is in.

    The GEMM reads it on the device, and leaves the exponentials of the ignored tokens unwritten.
    """

    def __init__(
        self,
        head: Head,
        tokens: Tokens[Tensor],
        kept: Tensor | None,
        needs: HeadNeeds,
        chunks: Chunks,
        class_weight: Tensor | None,
        formula: Formula,
        pending: AsyncCount | None,
    ) -> None:
        from . import triton_epilogue

        assert chunks.tile is not None
        weight, count, classes = head.linear_weight, tokens.target.shape[0], head.linear_weight.shape[0]
        self._kernels, self._pending = triton_epilogue, pending
        self._class_weight, self._formula = class_weight, formula
        self._limit = tokens.target.new_full((), count) if pending is None else pending.on_device
        self._sums = weight.new_empty(-(-classes // chunks.tile.cols), chunks.tokens, dtype=torch.float32)
        self._terms = weight.new_empty(count, 4, dtype=torch.float32)
        self._firsts = weight.new_full((classes,), count, dtype=torch.int32) if any(needs) else None
        super().__init__(head, tokens, kept, needs, chunks, None)

    def start(self) -> None:
        super().start()
        if self._pending is None or self.kept is None:
            return
        if (count := self._pending.wait()) == self.count:
            self.kept = None
            return
        self.count, self.kept, self._tokens = count, self.kept[:count], select(self._tokens, slice(count))
        if count < self._chunks.tokens:
            self._d_input[count : self._chunks.tokens].zero_()  # Ignored tokens' inputs had waited there.

    def finish(self) -> Gradients:
        _, d_weight, _ = gradients = super().finish()
        if self._needs.needs_weight and self.count:
            self._kernels.finish(d_weight, self.head.input, self.kept, self._tokens.target, self._terms, True)
        return gradients

    def _logits_and_loss(
        self, part: slice, inputs: Tensor, tokens: Tokens[Tensor], logits: Tensor, scratch: Tensor
    ) -> None:
        scaled = scratch if self._needs.needs_weight else None
        matrices = inputs, self.head.linear_weight, logits, scaled
        state = self._class_weight, self._sums, self._terms[part], self._firsts, self._limit
        self._kernels.forward(*matrices, tokens, *state, part.start, self._formula)

    def _input_gradient(self, part: slice, d_logits: Tensor, out: Tensor) -> Tensor:
        super()._input_gradient(part, d_logits, out)
        weight, target = self.head.linear_weight, self._tokens.target[part]
        self._kernels.finish(out, weight, None, target, self._terms[part], False)
        return out
