"""The C++ kernels, whose arguments kernels.h describes."""

from ...runtime.cpu.calls import call_kernel
from ...runtime.plan import Buffer, Plan, Scalar
from .table import CHUNK, Table


def run(plan: Plan, table: Table, scale: Buffer | None, stochastic: bool, scalars: list[Scalar]) -> None:
    sizes = [table.width, len(table.buffers) // table.width, table.chunks, CHUNK]
    call_kernel(plan, "adamw", [table.rows, scale], [*sizes, table.buffers[0].dtype, stochastic, *scalars])


def run_squares(plan: Plan, table: Table, sums: Buffer) -> None:
    scalars = table.width, table.chunks, CHUNK, table.buffers[0].dtype
    call_kernel(plan, "chunk_squares", [table.rows, sums], scalars)
