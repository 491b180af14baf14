"""Activations as every backend takes them: `rows` x `width` elements, with a row stride per tensor."""

from typing import NamedTuple

from ...runtime.plan import Buffer, Plan, Rows
from .._plans import planned


class Formula(NamedTuple):
    function: str
    """One of silu, gelu, gelu_tanh, gelu_quick, fatrelu, relu_squared and identity."""
    threshold: float = 0.0
    packed: bool = False
    """The gate and up are the halves of one tensor's last dimension."""
    gate_first: bool = True


class Grid(NamedTuple):
    rows: int
    width: int
    flat: bool
    """All tensors are one dense run of `width` elements, however long the sequence."""
    grain: int
    """A divisor of `width` that does not change with the sequence length."""


@planned
def forward(plan: Plan, formula: Formula, x: Buffer, up: Buffer | None, out: Buffer) -> None:
    """A backend gets the rows of the gate, up and `out = function(gate) * up`. All share a dtype."""
    rows: list[Rows | None]
    if formula.packed:
        grid, rows = _row_grid(out), [*halves_of(plan, formula, x), plan.rows(out)]
    else:
        grid, rows = _alike(plan, [x, up], [out])
    plan.kernels(__package__).run(plan, "forward", formula, grid, rows)


@planned
def joined(plan: Plan, formula: Formula, first: Buffer, x: Buffer, out: Buffer) -> None:
    """Each row of `out` gets that of `first`, and then the function of that of `x`."""
    run, target = plan.kernels(__package__).run, plan.rows(out)
    run(plan, "forward", Formula("identity"), _row_grid(first), [plan.rows(first), None, target])
    run(plan, "forward", formula, _row_grid(x), [plan.rows(x), None, target.shifted(first.shape[-1])])


def plan_backward(
    plan: Plan,
    formula: Formula,
    grad: Buffer,
    x: Buffer,
    up: Buffer | None,
    d_x: Buffer | None,
    d_up: Buffer | None,
    out: Buffer | None = None,
) -> None:
    """`out` is forward's result once more, for a caller who did not keep it."""
    rows: list[Rows | None]
    if formula.packed and d_x:
        halves = *halves_of(plan, formula, x), *halves_of(plan, formula, d_x)
        grid, rows = _row_grid(grad), [plan.rows(grad), *halves, out and plan.rows(out)]
    else:
        grid, rows = _alike(plan, [grad, x, up], [d_x, d_up, out])
    plan.kernels(__package__).run(plan, "backward", formula, grid, rows)


backward = planned(plan_backward)


def _alike(
    plan: Plan, inputs: list[Buffer | None], outputs: list[Buffer | None]
) -> tuple[Grid, list[Rows | None]]:
    """Tensors of one shape, inputs first. The outputs are dense and laid out alike."""
    model = next(filter(None, outputs))
    width = model.shape[-1] if model.shape else 1
    if all(_same_order(buffer, model) for buffer in inputs if buffer):
        grid = Grid(1, model.numel, flat=True, grain=width)
        return grid, [buffer and Rows(buffer, 0) for buffer in inputs + outputs]
    # Walk all tensors in the outputs' memory order, which need not be row-major.
    order = sorted(range(len(model.shape)), key=lambda axis: (model.shape[axis] > 1, -model.strides[axis]))
    width = model.shape[order[-1]]
    grid = Grid(model.numel // width, width, flat=False, grain=width)
    return grid, [buffer and plan.rows(buffer, order) for buffer in inputs + outputs]


def halves_of(plan: Plan, formula: Formula, packed: Buffer) -> tuple[Rows, Rows]:
    """The gate and up halves of a `[..., 2 * width]` tensor."""
    first = plan.rows(packed)
    second = first.shifted(packed.shape[-1] // 2)
    return (first, second) if formula.gate_first else (second, first)


def _row_grid(half: Buffer) -> Grid:
    return Grid(*half.extent, flat=False, grain=half.shape[-1])


def _same_order(buffer: Buffer, model: Buffer) -> bool:
    axes = zip(model.shape, buffer.strides, model.strides, strict=True)
    return all(a == b for size, a, b in axes if size > 1)
