"""How a kernel finds many tensors, each of which is cut into chunks."""

from itertools import accumulate
from typing import NamedTuple

from ...runtime.plan import Buffer, Plan

CHUNK = 2**14  # The elements of one tensor that a program or a thread takes at a time.


class Table(NamedTuple):
    rows: Buffer
    """Each tensor's first chunk, its size, and then its address in each list."""
    buffers: list[Buffer]
    """One list after another."""
    width: int
    """The tensors in a list."""
    chunks: int


def chunks_in(size: int) -> int:
    return -(-size // CHUNK)


def tabulate(plan: Plan, lists: list[list[Buffer]]) -> Table:
    sizes, buffers = [first.numel for first in lists[0]], [buffer for each in lists for buffer in each]
    *firsts, chunks = accumulate(map(chunks_in, sizes), initial=0)
    return Table(plan.addresses(buffers, header=[*firsts, *sizes]), buffers, len(sizes), chunks)
