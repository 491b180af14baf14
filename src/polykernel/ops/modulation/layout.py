"""Modulation as every backend takes it: `samples` of `tokens` rows of `width`. Outputs are contiguous."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import NamedTuple

from ...runtime.plan import Buffer, Plan, Rows


class Formula(NamedTuple):
    norm: str | None = None
    eps: float = 0.0
    offset: float = 0.0


class Extent(NamedTuple):
    samples: int
    tokens: int
    width: int


class Tokens(NamedTuple):
    """A buffer with a stride for its samples and one for their rows, as a slice of a joint sequence needs."""

    buffer: Buffer
    sample_stride: int
    stride: int


@dataclass(frozen=True)
class Forward:
    """`total = x + gate * branch`, and `out` is that, once rounded, modulated. Either step may be absent."""

    formula: Formula
    extent: Extent
    x: Tokens
    branch: Tokens | None
    gate: Rows | None
    scale: Rows | None
    shift: Rows | None
    total: Buffer | None
    out: Buffer | None


class Wanted(NamedTuple):
    """The gradients. One that is None is not wanted."""

    total: Buffer | None
    branch: Buffer | None
    gate: Buffer | None
    scale: Buffer | None
    shift: Buffer | None


@dataclass(frozen=True)
class Backward:
    """`grad` is that of `out`. `total` is what was modulated, and its statistics are recomputed."""

    formula: Formula
    extent: Extent
    grad: Tokens | None
    grad_total: Tokens | None
    total: Tokens | None
    branch: Tokens | None
    gate: Rows | None
    scale: Rows | None
    wanted: Wanted


def sample_axes(shape: Sequence[int], vector: Sequence[int]) -> int | None:
    """How many leading axes of `shape` the vector has too. None unless it is broadcast along all the rest."""
    padded = (1,) * (len(shape) - len(vector)) + tuple(vector)
    count = len(shape) - 1
    while count and padded[count - 1] == 1:
        count -= 1
    return count if padded[:count] == tuple(shape[:count]) and padded[-1] == shape[-1] else None


def extent_of(x: Buffer, axes: int) -> Extent:
    return Extent(prod(x.shape[:axes]), prod(x.shape[axes:-1]), x.shape[-1])


def tokens_of(plan: Plan, buffer: Buffer, axes: int) -> Tokens:
    """It is copied only if two strides do not describe it."""
    pairs = [*zip(buffer.shape, buffer.strides, strict=True)]
    samples, tokens = ([each for each in part if each[0] > 1] for part in (pairs[:axes], pairs[axes:-1]))
    neighbours = (*pairwise(samples), *pairwise(tokens))
    is_adjacent = buffer.shape[-1] == 1 or buffer.strides[-1] == 1
    if not (is_adjacent and all(outer == size * inner for (_, outer), (size, inner) in neighbours)):
        return tokens_of(plan, plan.contiguous(buffer), axes)
    return Tokens(buffer, samples[-1][1] if samples else 0, tokens[-1][1] if tokens else 0)


def flattened(
    matrices: Sequence[Tokens | None], vectors: Sequence[Rows | None]
) -> tuple[list[Buffer | None], list[int]]:
    """The buffers and strides in the order that kernels take them. An absent one's are 0."""
    buffers = [each and each.buffer for each in (*matrices, *vectors)]
    strides = [stride for each in matrices for stride in (each[1:] if each else (0, 0))]
    return buffers, strides + [each.stride if each else 0 for each in vectors]
