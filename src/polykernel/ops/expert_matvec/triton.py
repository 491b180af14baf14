"""Each choice is one row of `matvec`'s kernel. A second kernel adds a token's rows up."""

import triton.language as tl

from ...hardware import Tile, describe, plan_grid
from ...hardware.tiling import ceil_power_of_two
from ...runtime.plan import Buffer, Plan
from ...runtime.triton_launch import kernel, launch
from ...runtime.triton_math import round_to
from ...runtime.triton_overlap import start_next, wait_for_previous
from ...runtime.triton_tiles import own_tiles
from .. import matvec
from ..matvec.triton import Experts, multiply
from ..mx.formats import BLOCK
from .reference import Arguments

_SUMMED = 2048  # Numbers in one program, which is bound by latency.


def run(plan: Plan, call: Arguments, result: Buffer) -> None:
    chip, x, (tokens, k), width = describe(plan.device), call.x, call.experts.shape, result.shape[1]

    def halves(each: Buffer | None) -> list[Buffer]:
        """Of the first expert's outputs, for a gate."""
        return [each, each.shifted(each.numel // each.shape[0] // 2)][: 2 if call.gate else 1] if each else []

    layers = matvec.Arguments(x, halves(call.weight), x.dtype, x.dtype, halves(call.bias), gate=call.gate)
    layers = layers._replace(
        scales=halves(call.scales), block=BLOCK if call.scales else 0, overlaps=call.overlaps
    )
    rows = plan.empty((tokens * k, width), x.dtype) if call.gates else result
    multiply(plan, layers, [rows], Experts(call.experts, *call.weight.shape[:2]))
    if call.gates:
        choices = ceil_power_of_two(k)
        tile = Tile(
            choices, max(_SUMMED // choices, 8), min(4, chip.max_warps), 4 * _SUMMED, "a token's rows"
        )
        launch(
            plan,
            add_choices,
            grid=plan_grid(chip, tiles := tokens * -(-width // tile.cols)),
            tile=tile,
            pointers=[rows, call.experts, call.gates, call.residual, result],
            scalars=[tiles],
            overlaps=call.overlaps,
            reads_rows=False,
            WIDTH=width,
            K=k,
            EXPERTS=call.weight.shape[0],
        )


@kernel
def add_choices(
    rows: tl.tensor,
    experts: tl.tensor,
    gates: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    tiles: tl.int32,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    PDL: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    start_next(PDL)
    ready = wait_for_previous(PDL)
    first, last, step = own_tiles(tiles, LOOPS)
    for tile in range(first, last, step):
        token, cols = tl.cast(tile // ACROSS, tl.int64), tile % ACROSS * COLS + tl.arange(0, COLS)
        slots, exists = ready + token * K + tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[:, None] < K
        expert, gate = tl.load(experts + slots, exists, 0), tl.load(gates + slots, exists, 0.0)
        terms = tl.load(rows + slots * WIDTH + cols[None, :], exists & (cols[None, :] < WIDTH), 0.0)
        gate = tl.where((expert >= 0) & (expert < EXPERTS), gate.to(tl.float32), 0.0)
        total = tl.sum(terms.to(tl.float32) * gate, 0)
        if residual is not None:
            shortcut = tl.load(residual + ready + token * WIDTH + cols, cols < WIDTH, 0.0)
            total = round_to(total, result) + shortcut.to(tl.float32)
        tl.store(result + token * WIDTH + cols, total.to(result.dtype.element_ty), cols < WIDTH)
