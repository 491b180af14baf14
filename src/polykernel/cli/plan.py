"""Show each operator's tiles, warps and grid on a chip, which need not be present, and why."""

import argparse

from rich.console import Console

from ..measure.plan import Plans, plan
from ._options import add_on_chip_option, add_operator_options
from ._output import emit, heading, kibibytes, new_table, working


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", required=True, metavar="CHIP", help="such as sm_90, gfx942, pvc or Ascend910B4")
    add_operator_options(parser, dtypes=["bf16"])
    add_on_chip_option(parser)


def run(options: argparse.Namespace) -> int:
    with working():
        plans = plan(options.target, options.operators, options.dtype, options.on_chip_bytes)
    emit(plans, options, _show)
    return 0


def _show(console: Console, plans: Plans) -> None:
    chip = plans.chip
    programs = f"at most {chip.most_programs} programs"
    heading(console, f"{chip.name} ({chip.vendor}): {chip.cores} cores, {programs}")
    room = f"{kibibytes(chip.on_chip_bytes)} KiB on chip, from {chip.on_chip_source}"
    buffering = f", with {chip.buffers} buffers for each tile" if chip.buffers > 1 else ""
    console.print(f"{room}. Plans may take {kibibytes(plans.budget_bytes)}{buffering}.")
    table = new_table(["operator", "shape", "dtype", "kernel", "why"], ["tile", "warps", "grid", "KiB"])
    for row in plans.plans:
        sizes = f"{row.tile[0]} x {row.tile[1]}", str(row.warps), str(row.grid), kibibytes(row.on_chip_bytes)
        table.add_row(row.operator, row.shape, row.dtype, row.kernel, row.why, *sizes)
    console.print(table if plans.plans else "These operators run torch's own kernels, which need no plan.")
