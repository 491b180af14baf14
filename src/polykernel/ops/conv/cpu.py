"""The convolution on the C++ kernel, whose arguments kernels.h describes."""

import torch

from ...runtime.cpu.calls import call_kernel
from ...runtime.plan import Buffer, Plan
from .._documents import documents_in, has_64_bits, slots_in
from .._plans import mapped, planned

CHUNK = 32  # Tokens whose gradients are summed one after another.


def forward(
    plan: Plan,
    result: Buffer,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    cu_seqlens: Buffer | None,
    silu: bool,
    grad: Buffer | None = None,
    parts: Buffer | None = None,
) -> None:
    weight, bias, grad, cu_seqlens = mapped(plan.contiguous, Buffer, (weight, bias, grad, cu_seqlens))
    rows, dtypes = plan.rows(x), [(each or x).dtype for each in (x, weight, bias, grad)]
    sizes = documents_in(x, cu_seqlens), x.shape[1], slots_in(x, cu_seqlens, CHUNK), CHUNK, *weight.shape
    buffers = rows.buffer, weight, bias, grad, result, parts, cu_seqlens
    call_kernel(plan, "causal_conv1d", buffers, [*sizes, rows.stride, *dtypes, has_64_bits(cu_seqlens), silu])


@planned
def backward(
    plan: Plan,
    grad: Buffer,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    cu_seqlens: Buffer | None,
    silu: bool,
) -> tuple[Buffer, Buffer]:
    """The input's gradient, and by chunk those of the taps and the bias."""
    (width, taps), d_x = weight.shape, plan.empty(x.shape, x.dtype)
    parts = plan.empty((slots_in(x, cu_seqlens, CHUNK), taps + 1, width), torch.float32)
    forward(plan, d_x, x, weight, bias, cu_seqlens, silu, grad, parts)
    return d_x, parts
