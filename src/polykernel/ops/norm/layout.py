"""Norm work as every backend takes it: `rows` rows of `width` elements. Outputs are contiguous."""

from dataclasses import dataclass

from ...runtime.plan import Buffer, Rows


@dataclass(frozen=True)
class Formula:
    """`normed * (offset + weight) + bias`, where `normed` has a mean square of one."""

    eps: float
    offset: float = 0.0
    centred: bool = False
    """Subtract the mean first, as layer_norm does."""
    rounds_first: bool = False
    """Round `normed` to its input's dtype, and `offset + weight` to the weight's, before multiplying them."""


@dataclass(frozen=True)
class Forward:
    """With `total`, `x` plus any residual is rounded to its dtype, stored there, and then normalised."""

    formula: Formula
    rows: int
    width: int
    x: Rows
    residual: Rows | None
    weight: Buffer | None
    bias: Buffer | None
    out: Buffer
    total: Buffer | None


@dataclass(frozen=True)
class Backward:
    """`x` is what was normalised; its statistics are recomputed. A gradient that is None is not wanted."""

    formula: Formula
    rows: int
    width: int
    grad: Rows
    grad_total: Rows | None
    """The gradient that reaches `x` past the norm, to be added to `dx`."""
    x: Rows
    weight: Buffer | None
    dx: Buffer | None
    d_weight: Buffer | None
    d_bias: Buffer | None
