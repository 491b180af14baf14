"""Each choice is one row of `matvec`'s kernel. A second kernel adds a token's rows up."""

import triton.language as tl

from ...hardware import Tile, describe, plan_grid
from ...runtime.plan import Buffer, Plan
from ...runtime.triton_launch import kernel, launch
from ...runtime.triton_math import round_to
from ...runtime.triton_overlap import start_next, wait_for_previous
from ...runtime.triton_tiles import own_tiles
from .. import matvec
from ..matvec.triton import Experts, multiply
from ..mx.formats import BLOCK
from .reference import Arguments

_COLS_PER_LANE = 8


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
        cols = _COLS_PER_LANE * max(chip.warp_width, 32)
        tile = Tile(1, cols, 1, 4 * k * cols, "a token's rows")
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
    COLS: tl.constexpr,
    PDL: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """It uses no shared memory: on Hopper, a kernel that does overlaps badly with `matvec`."""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    start_next(PDL)
    ready = wait_for_previous(PDL)
    first, last, step = own_tiles(tiles, LOOPS)
    for tile in range(first, last, step):
        token, cols = tl.cast(tile // ACROSS, tl.int64), tile % ACROSS * COLS + tl.arange(0, COLS)
        total = tl.zeros((COLS,), tl.float32)
        for choice in tl.static_range(K):
            slot = ready + token * K + choice
            expert, gate = tl.load(experts + slot), tl.load(gates + slot).to(tl.float32)
            terms = tl.load(rows + slot * WIDTH + cols, cols < WIDTH, 0.0).to(tl.float32)
            total = tl.fma(terms, tl.where((expert >= 0) & (expert < EXPERTS), gate, 0.0), total)
        if residual is not None:
            shortcut = tl.load(residual + ready + token * WIDTH + cols, cols < WIDTH, 0.0)
            total = round_to(total, result) + shortcut.to(tl.float32)
        tl.store(result + token * WIDTH + cols, total.to(result.dtype.element_ty), cols < WIDTH)
