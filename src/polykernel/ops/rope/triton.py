"""The plan for the Triton rotary kernel."""

from ...hardware import describe, plan_grid, plan_rows
from ...runtime.plan import Plan, vector_width
from ...runtime.triton_launch import launch
from .layout import Rope
from .triton_kernels import rope_kernel

LIVE_COPIES = 4
THREAD_BYTES = 32  # One 128-bit access for each half.


def rotate(plan: Plan, work: Rope) -> None:
    chip = describe(plan.device)
    tensors = [work.q.source, work.q.target, work.k.source, work.k.target]
    buffers = [heads.buffer for heads in (*tensors, work.cos, work.sin)]
    strides = [stride for heads in tensors for stride in heads.strides]
    strides += [*work.cos.strides[:2], *work.sin.strides[:2]]
    vector = vector_width(buffers, [work.rotary, work.q.head_size, work.k.head_size, *strides])
    element_bytes = min(buffer.dtype.itemsize for buffer in buffers)
    tile = plan_rows(
        chip,
        width=work.rotary,
        max_rows=max(work.q.heads, work.k.heads),
        row_stride=max(heads.strides[2] for heads in tensors),
        element_bytes=element_bytes,
        live_copies=LIVE_COPIES,
        thread_elements=THREAD_BYTES // element_bytes,
    )
    tokens = work.outer * work.inner
    launch(
        plan,
        rope_kernel,
        grid=plan_grid(chip, tokens),
        tile=tile,
        pointers=buffers,
        scalars=[*(stride // vector for stride in strides), tokens, work.inner],
        Q_HEADS=work.q.heads,
        Q_SIZE=work.q.head_size,
        K_HEADS=work.k.heads,
        K_SIZE=work.k.head_size,
        ROTARY=work.rotary,
        PAIRS=tile.cols // 2,
        INTERLEAVED=work.turn.interleaved,
        TRANSPOSED=work.turn.transposed,
        ALTERNATING=work.turn.alternating,
        VECTOR=vector,
        LOOPS=chip.caps_grid or tokens > chip.most_programs,
    )
