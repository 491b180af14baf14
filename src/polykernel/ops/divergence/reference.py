"""The definition, with both models' logits in memory."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..loss.layout import Formula
from ..loss.loop import IGNORED
from ..loss.reference import transformed
from .layout import Mixture


def linear_divergence(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    return_entropy: bool = False,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    workspace_bytes: int | None = None,
) -> Any:
    mixture = Mixture.of(beta, temperature, (logit_scale, softcap), (teacher_logit_scale, teacher_softcap))
    head, teacher = (input, linear_weight, linear_bias), (teacher_input, teacher_weight, teacher_bias)
    results = divergences(head, teacher, mask, mixture)
    count = 1 if reduction == "sum" else results[0].numel() if mask is None else mask.sum()
    loss, entropy = (each.sum() / count for each in results)
    return (loss, entropy) if return_entropy else loss


def divergences(
    head: Sequence[Any], teacher: Sequence[Any], mask: Tensor | None, mixture: Mixture
) -> tuple[Tensor, Tensor]:
    """Each token's, and the student's entropy. A masked class, at -inf in both, adds nothing."""
    beta, scale, softcap, teacher_scale, teacher_softcap = mixture
    logits, taught = _logits(mask, *head), _logits(mask, *teacher)
    log_p = transformed(logits, Formula(IGNORED, 0.0, scale, softcap)).log_softmax(-1)
    log_q = transformed(taught, Formula(IGNORED, 0.0, teacher_scale, teacher_softcap)).log_softmax(-1)
    if beta in (0, 1):
        losses = _kl(log_p, log_q) if beta else _kl(log_q, log_p)
    else:
        is_masked = log_p.isneginf() & log_q.isneginf()
        log_m = torch.logaddexp(log_p.masked_fill(is_masked, 0.0) + math.log1p(-beta), log_q + math.log(beta))
        losses = beta * _kl(log_q, log_m) + (1 - beta) * _kl(log_p, log_m)
    results = losses, -_kl(log_p.detach(), log_p.new_zeros(()))
    return results if mask is None else (results[0].where(mask, 0.0), results[1].where(mask, 0.0))


def _logits(mask: Tensor | None, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Whatever a masked token has must not reach a gradient."""
    if mask is None:
        return functional.linear(input, weight, bias)
    kept = mask[..., None]
    return functional.linear(input.where(kept, 0.0), weight, bias).where(kept, 0.0)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second).masked_fill(first.isneginf(), 0.0)).sum(-1)
