"""The loop over chunks, with the teacher's logits in a second buffer."""

from dataclasses import replace

import torch
from torch import Tensor

from ...runtime import backends
from .._context import prefer_huge_pages
from .._plans import kernels_for
from ..loss.chunks import FALLBACK_SHARE, plan_chunks
from ..loss.layout import Head, HeadNeeds, Tokens
from ..loss.linear import lacks_kernels
from ..loss.loop import IGNORED, ChunkLoop, kept_tokens, linear_into
from . import fallback
from .layout import Mixture


class DivergenceLoop(ChunkLoop):
    """`losses` and `entropies` are those of the kept tokens, whose `target` is only ever 0 or ignored."""

    def __init__(
        self,
        head: Head,
        teacher: Head,
        mask: Tensor | None,
        factor: Tensor,
        mixture: Mixture,
        workspace: int,
        needs: HeadNeeds,
    ) -> None:
        x, (classes, hidden) = head.input, head.linear_weight.shape
        target = x.new_zeros(len(x), dtype=torch.int64) if mask is None else torch.where(mask, 0, IGNORED)
        kept = None if mask is None else kept_tokens(target, IGNORED)
        target = target if kept is None else target[kept]
        self.losses, self.entropies = (x.new_empty(len(target), dtype=torch.float32) for _ in range(2))
        # There is no kernel in C++: the GEMMs are nearly all of a CPU's work.
        self._falls_back = lacks_kernels(x) or backends.kernel_backend(x.device) != "triton"
        self._teacher, self._mixture, self._spare_bytes = teacher, mixture, int(workspace * FALLBACK_SHARE)
        copies = kept is not None and not (needs.needs_input and classes >= hidden)
        gathered = 0 if kept is None else copies * hidden + teacher.input.shape[1]
        chunks = plan_chunks(
            len(target),
            hidden,
            classes,
            x.element_size(),
            workspace - self._falls_back * self._spare_bytes,
            extra=classes * teacher.input.element_size() + gathered * x.element_size(),
            sums_weight=needs.needs_weight,
        )
        chunks = replace(chunks, copies=copies, stride=classes if self._falls_back else chunks.stride)
        self._taught = prefer_huge_pages(teacher.input.new_empty(chunks.tokens, chunks.stride))
        tokens = Tokens(target, factor, losses=self.losses, entropies=self.entropies)
        super().__init__(head, tokens, kept, needs, chunks, None)

    def _logits_and_loss(
        self, part: slice, inputs: Tensor, tokens: Tokens[Tensor], logits: Tensor, scratch: Tensor
    ) -> None:
        taught, rows = (
            self._taught[: len(logits), : logits.shape[1]],
            part if self.kept is None else self.kept[part],
        )
        linear_into(logits, self.head._replace(input=inputs))
        linear_into(taught, self._teacher._replace(input=self._teacher.input[rows]))
        if self._falls_back:
            fallback.divergence(self._spare_bytes, self._mixture, logits, taught, any(self._needs), tokens)
        else:
            kernels_for(__package__, logits.device).divergence(
                self._mixture, logits, taught, any(self._needs), tokens
            )
