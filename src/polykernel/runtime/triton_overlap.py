"""Programmatic dependent launch (PDL): on Hopper, a kernel may start while the one before it still runs.

Before it waits, a kernel may read only what no recent kernel writes, and must write nothing. Every program
must wait, since the kernel after it relies on that for all earlier ones.
"""

import triton
import triton.language as tl


@triton.jit
def wait_for_previous(PDL: tl.constexpr) -> None:
    if PDL:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def start_next(PDL: tl.constexpr) -> None:
    """Once every program has said so."""
    if PDL:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Their cache lines, into L2."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1)
