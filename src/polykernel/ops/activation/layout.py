"""Activation work as every backend takes it: `rows` x `width` elements, with a row stride per tensor."""

from dataclasses import dataclass

from ...runtime.plan import Buffer, Plan, Rows


@dataclass(frozen=True)
class Grid:
    rows: int
    width: int
    flat: bool
    """All tensors are one dense run of `width` elements, however long the sequence."""
    grain: int
    """A divisor of `width` that does not change with the sequence length."""


@dataclass(frozen=True)
class Forward:
    """`out = function(gate)`, times `up` if there is one. All tensors share a dtype."""

    function: str
    """One of silu, gelu, gelu_tanh, gelu_quick and fatrelu."""
    threshold: float
    grid: Grid
    gate: Rows
    up: Rows | None
    out: Rows


@dataclass(frozen=True)
class Backward:
    """The gradients of `Forward`; one that is None is not wanted."""

    function: str
    threshold: float
    grid: Grid
    grad: Rows
    gate: Rows
    up: Rows | None
    d_gate: Rows | None
    d_up: Rows | None
    product: Rows | None = None
    """Forward's result once more, for a caller who did not keep it."""


def alike(plan: Plan, inputs: list[Buffer], outputs: list[Buffer]) -> tuple[Grid, list[Rows]]:
    """Tensors of one shape, inputs first. The outputs are dense and laid out alike."""
    model = outputs[0]
    width = model.shape[-1] if model.shape else 1
    if all(_same_order(buffer, model) for buffer in inputs):
        grid = Grid(1, model.numel, flat=True, grain=width)
        return grid, [Rows(buffer, 0) for buffer in inputs + outputs]
    # Walk all tensors in the outputs' memory order, which need not be row-major.
    order = sorted(range(len(model.shape)), key=lambda axis: (model.shape[axis] > 1, -model.strides[axis]))
    width = model.shape[order[-1]]
    grid = Grid(model.numel // width, width, flat=False, grain=width)
    return grid, [plan.rows(buffer, order) for buffer in inputs + outputs]


def halves(plan: Plan, packed: Buffer, *, gate_first: bool) -> tuple[Rows, Rows]:
    """The gate and up halves of a `[..., 2 * width]` tensor."""
    first = plan.rows(packed)
    second = first.shifted(packed.shape[-1] // 2)
    return (first, second) if gate_first else (second, first)


def row_grid(half: Buffer) -> Grid:
    width = half.shape[-1]
    return Grid(half.numel // width, width, flat=False, grain=width)


def _same_order(buffer: Buffer, model: Buffer) -> bool:
    return all(
        a == b for size, a, b in zip(model.shape, buffer.strides, model.strides, strict=True) if size > 1
    )
