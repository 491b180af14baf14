"""Which positions of a padded batch the layers must run on."""

from collections.abc import Sequence

from torch import Tensor


def kept_positions(real: Tensor, labelled: Sequence[Tensor], pooled: Tensor, *, whole_rows: bool) -> Tensor:
    """The real ones, those whose own or next token has a label, and those that a pooler takes.

    `whole_rows` is for attention in which a query that sees no key gets a mean over its whole row.
    """
    kept = real | pooled
    for each in labelled:
        kept |= each
        kept[:, :-1] |= each[:, 1:]
    return kept | (kept & ~real).any(1, keepdim=True) if whole_rows else kept


def with_all_before(kept: Tensor) -> Tensor:
    """In a recurrence, even a pad moves the state for the tokens after it."""
    return kept.flip(1).cumsum(1).flip(1) > 0
