"""A slot is one of a token's `k` choices, numbered `token * k + choice`. Sorted rows are slots by expert."""

from typing import NamedTuple

from torch import Tensor

# Operators say of a matrix how many consecutive slots each of its rows stands for, or else this.
SORTED = 0


class Routing(NamedTuple):
    """Each token's experts, and a stable sort of the slots by expert. Padding slots come last in it."""

    experts: Tensor
    """`[tokens, k]`, int64. A padding slot has -1."""
    gates: Tensor
    """`[tokens, k]`, in the logits' dtype. A padding slot has 0."""
    counts: Tensor
    """`[experts]`, int32, as are the rest."""
    offsets: Tensor
    """`[experts + 1]`. Expert `e` has the sorted rows from `offsets[e]` up to `offsets[e + 1]`."""
    gather: Tensor
    """`[tokens * k]`: each sorted row's slot. Its token is `gather // k`."""
    scatter: Tensor
    """`[tokens * k]`: each slot's sorted row."""


class Order(NamedTuple):
    """The last three fields of a `Routing`."""

    offsets: Tensor
    gather: Tensor
    scatter: Tensor


class Weights(NamedTuple):
    """Every expert's linear layer. With `scales`, `weight` is MXFP4. It is used in the input's dtype."""

    weight: Tensor
    scales: Tensor | None
    bias: Tensor | None
