"""Rotary work as every backend takes it: `outer` x `inner` tokens, each with heads of adjacent elements."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ...runtime.plan import Buffer, Plan


class Turn(NamedTuple):
    unsqueeze_dim: int
    interleaved: bool
    """Pairs are neighbours, not one from each half."""
    transposed: bool = False
    alternating: bool = False
    """Both elements of an interleaved pair take its first cosine and its second sine."""


@dataclass(frozen=True)
class Heads:
    """A tensor indexed by [outer, inner, head, element]. The stride of a dimension of size one is 0."""

    buffer: Buffer
    strides: tuple[int, int, int]


@dataclass(frozen=True)
class Rotation:
    source: Heads
    target: Heads
    heads: int
    head_size: int


@dataclass(frozen=True)
class Rope:
    """Turn the first `rotary` elements of each head in pairs (x1, x2), and copy the rest.

    Forward gives (x1 c1 - x2 s1, x2 c2 + x1 s2), and its transpose (x1 c1 + x2 s2, x2 c2 - x1 s1).
    """

    outer: int
    inner: int
    rotary: int
    turn: Turn
    q: Rotation
    k: Rotation
    cos: Heads
    sin: Heads


def head_axis(cos_dims: int, unsqueeze_dim: int) -> int:
    """The axis that the tables are broadcast over, counted from the end."""
    return unsqueeze_dim if unsqueeze_dim < 0 else unsqueeze_dim - cos_dims - 1


def arrange(plan: Plan, inputs: list[Buffer], outputs: list[Buffer], turn: Turn) -> Rope:
    """`inputs` are q, k, cos and sin, and have at most four dimensions. An absent k gets no heads."""
    q, *keys, cos, sin = (plan.unit_stride(buffer) for buffer in inputs)
    heads = head_axis(len(cos.shape), turn.unsqueeze_dim)
    outer, inner = (axis for axis in (-4, -3, -2) if axis != heads)

    def size(buffer: Buffer, axis: int) -> int:
        return buffer.shape[axis] if -axis <= len(buffer.shape) else 1

    def stride(buffer: Buffer, axis: int) -> int:
        return buffer.strides[axis] if size(buffer, axis) > 1 else 0

    def tensor(buffer: Buffer) -> Heads:
        return Heads(buffer, (stride(buffer, outer), stride(buffer, inner), stride(buffer, heads)))

    def table(buffer: Buffer) -> Heads:
        # A table lacks the head axis, so the axes before that one sit one place nearer the end.
        strides = stride(buffer, outer + (outer < heads)), stride(buffer, inner + (inner < heads)), 0
        return Heads(buffer, strides)

    def rotation(source: Buffer, target: Buffer) -> Rotation:
        return Rotation(tensor(source), tensor(target), size(source, heads), source.shape[-1])

    first = rotation(q, outputs[0])
    rotations = first, rotation(keys[0], outputs[1]) if keys else replace(first, heads=0)
    tokens = size(q, outer), size(q, inner)
    return Rope(*tokens, cos.shape[-1], turn, *rotations, table(cos), table(sin))
