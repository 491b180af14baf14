"""Group norm as every backend takes it. A row is a channel, or with channels last a position."""

from dataclasses import dataclass

from ...runtime.plan import Buffer, Rows


@dataclass(frozen=True)
class Work:
    """With `grad` it is backward, which reads the statistics. A result that is None is not wanted."""

    samples: int
    channels: int
    positions: int
    groups: int
    channels_last: bool
    eps: float
    silu: bool
    x: Rows
    grad: Rows | None
    weight: Buffer | None
    bias: Buffer | None
    statistics: Buffer
    """Each group's mean and inverse deviation."""
    out: Buffer | None
    """The result or x's gradient, with no gaps between its rows."""
    d_weight: Buffer | None
    d_bias: Buffer | None
