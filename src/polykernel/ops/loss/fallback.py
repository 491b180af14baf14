"""The row kernel's work in plain PyTorch, for where no kernel runs. It needs neither autograd nor float64."""

import torch
from torch import Tensor
from torch.nn import functional

from .chunks import FALLBACK_SHARE, MIB
from .layout import Formula, Tokens
from .loop import select

RESCALED_BYTES = 16 * MIB


def cross_entropy(
    workspace_bytes: int,
    weight: Tensor | None,
    formula: Formula,
    logits: Tensor,
    gradient: Tensor | None,
    padding: int,
    tokens: Tokens[Tensor],
) -> None:
    """On as many rows at a time as have room for their fp32 copies."""
    copies = 1 + bool(formula.softcap) + 2 * bool(formula.smoothing or tokens.entropies is not None)
    size = max(1, int(workspace_bytes * FALLBACK_SHARE) // (4 * copies * logits.shape[1]))
    for start in range(0, len(logits), size):
        part = slice(start, start + size)
        out = None if gradient is None else gradient[part]
        _block(weight, formula, logits[part], out, select(tokens, part))


def rescale(tensor: Tensor, factor: Tensor) -> None:
    """In fp32, since a half-precision tensor on a GPU would round the factor."""
    for part in tensor.split(max(1, RESCALED_BYTES // (4 * tensor.shape[1:].numel()))):
        part.copy_(part.float().mul_(factor))


def _block(
    weight: Tensor | None, formula: Formula, logits: Tensor, gradient: Tensor | None, tokens: Tokens[Tensor]
) -> None:
    target, d_losses, d_squares, d_entropies, losses, squares, entropies, predictions, statistics, *_ = tokens
    (ignore_index, smoothing, scale, softcap), width = formula, logits.shape[1]
    kept, places = target != ignore_index, target.clamp(0, width - 1)
    z, tanh = logits.to(torch.float32, copy=True), None
    if scale != 1:
        z *= scale
    if softcap:
        tanh = z.div_(softcap).tanh_()
        z = tanh * softcap
    recalled = statistics if losses is None else None
    peak = z.amax(1) if recalled is None else recalled[:, 0]
    z -= peak[:, None]
    # PyTorch's own refusal of a target that is out of range, on every device.
    depth = functional.nll_loss(z, target, ignore_index=ignore_index, reduction="none")
    exponentials = z.exp() if smoothing or entropies is not None else z.exp_()
    total = exponentials.sum(1) if recalled is None else recalled[:, 1]
    log_total, spread = total.log(), smoothing / width
    own = (1 - smoothing) * (torch.ones_like(total) if weight is None else weight[places])
    weights = width if weight is None else weight.sum()

    if losses is not None:
        loss = own * (depth + log_total)
        if smoothing:
            loss += spread * (weights * log_total - (z if weight is None else z * weight).sum(1))
        losses.copy_(loss.where(kept, 0.0))
        if squares is not None:
            squares.copy_((peak + log_total).square().where(kept, 0.0))
        if tokens.means is not None:
            tokens.means.copy_((z.mean(1) + peak).where(kept, 0.0))
        if tokens.collisions is not None:
            tokens.collisions.copy_((exponentials.square().sum(1) / total.square()).where(kept, 0.0))
        if entropies is not None:
            # A masked class adds nothing, not 0 * -inf.
            mean = (z.masked_fill_(z.isneginf(), 0.0) * exponentials).sum(1) / total
            entropies.copy_((log_total - mean).where(kept, 0.0))
        if predictions is not None:
            predictions.copy_(logits.argmax(1).where(kept, -1))
        if statistics is not None:
            statistics[:, 0], statistics[:, 1], statistics[:, 2] = peak, total, weights
    if gradient is None:
        return

    d_losses = torch.zeros_like(total) if d_losses is None else d_losses.expand_as(total)
    level = d_losses * (own + spread * weights)
    if d_squares is not None:
        level += 2 * (peak + log_total) * d_squares
    if d_entropies is None:
        d_z = exponentials.mul_((level / total)[:, None])
    else:
        tilts = z.sub_(mean[:, None]).mul_((-d_entropies / total)[:, None])
        d_z = exponentials.mul_(tilts.add_((level / total)[:, None]))
    d_z.scatter_(1, places[:, None], d_z.gather(1, places[:, None]) - (d_losses * own)[:, None])
    if smoothing:
        d_z -= (spread * d_losses)[:, None] * (1.0 if weight is None else weight)
    if tanh is not None:
        d_z *= tanh.square_().neg_().add_(1)
    if scale != 1:
        d_z *= scale
    gradient.copy_(d_z.masked_fill_(~kept[:, None], 0.0))
