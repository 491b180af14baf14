"""The work as every backend takes it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...runtime.plan import Buffer
from ..norm.layout import Formula
from ..rope.layout import Turn


class Options(NamedTuple):
    eps: float
    offset: float
    casting: str
    unsqueeze_dim: int
    interleaved: bool


@dataclass(frozen=True)
class Side:
    """The queries, or the keys."""

    x: Buffer
    weight: Buffer
    normed_dtype: torch.dtype
    result: Buffer
    """The output, or in backward the gradient of `x`, which is dense."""
    grad: Buffer | None = None
    d_weight: Buffer | None = None


@dataclass(frozen=True)
class NormedRope:
    formula: Formula
    sides: tuple[Side, ...]
    """The queries and the keys, or one of them."""
    cos: Buffer
    sin: Buffer
    turn: Turn
