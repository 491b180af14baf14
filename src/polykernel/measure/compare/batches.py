"""A job's random tokens, laid out as transformers' collators do it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.loss.loop import IGNORED
from .configs import text_config
from .jobs import PACKED, PADDED
from .results import Job
from .tasks import Task

MASKED_SHARE = 0.15


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]
    """The model's arguments, without the labels."""
    labels: Tensor
    judged: Tensor
    """True at the positions whose outputs must be eager's."""
    real_tokens: int
    autocast: torch.dtype | None = None

    @property
    def tokens(self) -> Tensor:
        tokens: Tensor = self.inputs["input_ids"]
        return tokens

    def precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.tokens.device.type, self.autocast) if self.autocast else nullcontext()

    def loss(self, model: nn.Module) -> Tensor:
        with self.precision():
            loss: Tensor = model(**self.inputs, labels=self.labels).loss
        return loss


def causal_batch(tokens: Tensor) -> Batch:
    """A causal LM's full job on the given tokens."""
    everywhere = torch.ones_like(tokens, dtype=torch.bool)
    return Batch({"input_ids": tokens, "use_cache": False}, tokens, everywhere, tokens.numel())


def random_batch(job: Job, config: Any, device: torch.device) -> Batch:
    task, generator = Task(job.task), torch.Generator().manual_seed(0)
    tokens, others = torch.randint(
        text_config(config).vocab_size, (2, job.batch, job.length), generator=generator
    )
    real = torch.arange(job.length) < torch.tensor([[sum(row)] for row in job.lengths])
    tensors, labelled = {"input_ids": tokens}, real
    if job.name == PADDED:
        tensors = {"input_ids": tokens.where(real, _pad_token(config)), "attention_mask": real.long()}
    if job.name == PACKED:
        positions = torch.stack([torch.cat([torch.arange(size) for size in row]) for row in job.lengths])
        tensors["position_ids"], labelled = positions, positions != 0
    if task is Task.MASKED_LM:
        chosen = torch.rand(real.shape, generator=generator) < MASKED_SHARE
        chosen[:, 1] = True  # However small the batch, its loss has a term.
        labelled = real & chosen
    labels = (tokens if task is Task.CAUSAL_LM else others).where(labelled, IGNORED)
    inputs: dict[str, Any] = {name: tensor.to(device) for name, tensor in tensors.items()}
    if task.decodes:
        inputs["use_cache"] = False
    judged = real if job.unpad else torch.ones_like(real)
    return Batch(inputs, labels.to(device), judged.to(device), int(real.sum()))


def random_prompt(length: int, config: Any, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(text_config(config).vocab_size, (1, length), generator=generator).to(device)


def _pad_token(config: Any) -> int:
    text = text_config(config)
    token = getattr(text, "pad_token_id", None)
    return token if isinstance(token, int) and 0 <= token < text.vocab_size else 0
