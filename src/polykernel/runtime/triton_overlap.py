"""Programmatic dependent launch (PDL): on Hopper, a kernel may start while the one before it still runs.

Before it waits, a kernel may read only what no recent kernel writes, and must write nothing. Every program
must wait, since the kernel after it relies on that for all earlier ones.
"""

import triton
import triton.language as tl


@triton.jit
def start_next(PDL: tl.constexpr) -> None:
    """Once every program has said so. Programs that only wait hold up none of an earlier kernel's."""
    if PDL:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def wait_for_previous(PDL: tl.constexpr) -> tl.tensor:
    """A zero, to add to each pointer that must wait. Triton's pipeliner would hoist its loads otherwise."""
    zero = 0
    if PDL:
        zero = tl.inline_asm_elementwise("griddepcontrol.wait; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
    return zero * 16  # The pointers stay aligned.
