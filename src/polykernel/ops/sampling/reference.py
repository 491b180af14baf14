"""The definition, in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class State(NamedTuple):
    """What is written: `log[step]` gets `tokens` and `unfinished`, and the positions go up by one."""

    tokens: Tensor
    unfinished: Tensor
    log: Tensor
    seen: Tensor | None
    """The tokens that the penalty applies to."""
    position: Tensor | None
    position_ids: Tensor | None


def sample_tokens(
    logits: Tensor,
    noise: Tensor | None,
    state: State,
    ends: Tensor | None,
    pad: Tensor | None,
    filters: bool,
    step: int,
    bans_ends: int,
    top_k: int,
    penalty: float,
    temperature: float,
    top_p: float,
    min_p: float,
) -> None:
    scores, vocabulary = logits.float(), torch.arange(logits.shape[1], device=logits.device)
    if state.seen is not None:
        scores = scores.where(state.seen == 0, torch.where(scores < 0, scores * penalty, scores / penalty))
    if ends is not None and bans_ends:
        scores = scores.masked_fill(torch.isin(vocabulary, ends), -torch.inf)
    if noise is not None:
        scores = (
            _filtered(scores / temperature, top_k, top_p, min_p) if filters else scores / temperature
        ).softmax(1)
        # As a device assertion on a GPU, it costs no wait.
        scores = scores.gather(1, vocabulary.where(~scores.isnan(), -1)) / noise
    tokens = scores.argmax(1)
    if ends is not None and pad is not None:
        tokens = tokens.where(state.unfinished != 0, pad)
        state.unfinished.masked_fill_(torch.isin(tokens, ends), 0)
    state.tokens.copy_(tokens)
    state.log[step] = torch.stack((tokens, state.unfinished))
    if state.seen is not None:
        state.seen.logical_or_(vocabulary == tokens[:, None])
    for each in (state.position, state.position_ids):
        if each is not None:
            each.add_(1)


def _filtered(scores: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    """Top-k keeps all ties, and top-p the later ones."""
    ranked, order = scores.sort(stable=True)
    if 0 < top_k < scores.shape[1]:
        ranked = ranked.masked_fill(ranked < ranked[:, -top_k, None], -torch.inf)
    shares = ranked.softmax(1)
    is_out = (shares < min_p * shares[:, -1:]) | ((shares.cumsum(1) <= 1 - top_p) & (top_p < 1))
    return scores.scatter(1, order, ranked.masked_fill(functional.pad(is_out[:, :-1], (0, 1)), -torch.inf))
