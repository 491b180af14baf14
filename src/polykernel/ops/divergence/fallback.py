"""The row kernel's work in plain PyTorch, for where none runs."""

import math

import torch
from torch import Tensor

from ..loss.layout import Tokens
from ..loss.loop import IGNORED, select
from .layout import Mixture

COPIES = 7  # Of a row, in fp32.


def divergence(
    spare_bytes: int, mixture: Mixture, logits: Tensor, teacher: Tensor, writes: bool, tokens: Tokens[Tensor]
) -> None:
    """If it `writes`, the logits become their gradient."""
    size = max(1, spare_bytes // (4 * COPIES * logits.shape[1]))
    for start in range(0, len(logits), size):
        part = slice(start, start + size)
        _block(mixture, logits[part], teacher[part], writes, select(tokens, part))


def _block(mixture: Mixture, logits: Tensor, teacher: Tensor, writes: bool, tokens: Tokens[Tensor]) -> None:
    assert tokens.losses is not None and tokens.entropies is not None and tokens.d_losses is not None
    (log_p, tanh), (log_q, _) = _log_probs(logits, *mixture[1:3]), _log_probs(teacher, *mixture[3:])
    beta, kept, p = mixture.beta, tokens.target != IGNORED, log_p.exp()
    tokens.entropies.copy_(-_terms(p, log_p, 0.0).sum(1).where(kept, 0.0))
    if beta == 0:
        loss = _terms(q := log_q.exp(), log_q, log_p).sum(1)
        d_z = p.sub_(q)
    else:
        other = log_q if beta == 1 else torch.logaddexp(log_p + math.log1p(-beta), log_q + math.log(beta))
        own = (terms := _terms(p, log_p, other)).sum(1)
        d_z = terms.sub_(p.mul_(own[:, None])).mul_(1 - beta or 1.0)
        loss = own if beta == 1 else (1 - beta) * own + beta * _terms(log_q.exp(), log_q, other).sum(1)
    tokens.losses.copy_(loss.where(kept, 0.0))
    if writes:
        d_z = d_z if tanh is None else d_z.mul_(tanh.square_().neg_().add_(1))
        logits.copy_(d_z.mul_(tokens.d_losses * mixture.scale).masked_fill_(~kept[:, None], 0.0))


def _log_probs(logits: Tensor, scale: float, softcap: float) -> tuple[Tensor, Tensor | None]:
    z = logits.to(torch.float32, copy=True).mul_(scale)
    tanh = z.div_(softcap).tanh_() if softcap else None
    return (z if tanh is None else tanh * softcap).log_softmax(1), tanh


def _terms(p: Tensor, log_p: Tensor, other: Tensor | float) -> Tensor:
    """A masked class adds nothing, not 0 * -inf."""
    return (log_p - other).masked_fill_(log_p.isneginf(), 0.0).mul_(p)
