"""Attention as torch operators. `cu_seqlens` is read inside them, so a graph depends on no length."""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ..._compat import attention as aten
from .._gradients import pull_back, spread
from .._op import Derivative, Gradients, Needs, operator
from . import cpu, flash, reference, sdpa
from .bounds import known_lengths
from .layout import Visibility, common_dim


class Options(NamedTuple):
    causal: bool
    window: int | None
    scale: float | None

    @property
    def sees(self) -> Visibility:
        return Visibility(self.causal, self.window)


class Wanted(NamedTuple):
    needs_q: bool
    needs_k: bool
    needs_v: bool


def kernels_for(q: Tensor, v: Tensor, cu_seqlens: Tensor) -> ModuleType:
    """No setting enters into it, since backward must choose as forward did."""
    if q.is_cpu:
        return cpu if aten.HAS_CPU_FLASH else sdpa
    # ROCm's builds differ in the shape of the logsumexp.
    may_flash = q.is_cuda and torch.version.hip is None and len(cu_seqlens) - 1 <= flash.MOST_DOCUMENTS
    return flash if may_flash and flash.serves(q.device, q.dtype, common_dim(q, v)) else sdpa


def _reference(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    return reference.with_logsumexp(q, k, v, cu_seqlens, options.sees, options.scale)


@operator("varlen_attention", reference=_reference)
def attention(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """The output, and a logsumexp that is for backward alone."""
    kernels, scale = kernels_for(q, v, cu_seqlens), reference.scale_for(q, options.scale)
    output, logsumexp = kernels.forward(q, k, v, cu_seqlens, options.sees, scale)
    return _narrowed(output, v), logsumexp


@attention.fake
def _(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    (tokens, heads, _), wide = q.shape, torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(tokens, heads, v.shape[2]), q.new_empty(heads, tokens, dtype=wide)


@attention.flops
def _flops(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, options: Options) -> int:
    """Hidden scores count too, as in torch's figure for SDPA."""
    lengths = known_lengths(cu_seqlens, q.shape[0]) or [q.shape[0]]
    return 2 * q.shape[1] * (q.shape[2] + v.shape[2]) * sum(length * length for length in lengths)


@attention.derivative
def _(
    needs: Needs,
    result: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    options: Options,
) -> Derivative:
    wanted = Wanted(*needs[:3])

    def backward(grad: Tensor, _: Tensor | None, *saved: Tensor) -> Gradients:
        q, k, v, cu_seqlens, output, logsumexp = saved
        return spread(_gradients(grad, q, k, v, cu_seqlens, output, logsumexp, options, wanted), wanted)

    return Derivative(backward, (q, k, v, cu_seqlens, *result), constants=result[1:])


def _gradients_reference(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    options: Options,
    wanted: Wanted,
) -> list[Tensor]:
    return pull_back(lambda q, k, v: _reference(q, k, v, cu_seqlens, options)[0], (q, k, v), wanted, grad)


@operator("varlen_attention_backward", reference=_gradients_reference)
def _gradients(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    options: Options,
    wanted: Wanted,
) -> list[Tensor]:
    kernels, scale = kernels_for(q, v, cu_seqlens), reference.scale_for(q, options.scale)
    found = kernels.backward(grad, q, k, v, output, logsumexp, cu_seqlens, options.sees, scale)
    return [_narrowed(d_x, x) for d_x, x, need in zip(found, (q, k, v), wanted, strict=True) if need]


@_gradients.fake
def _(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    options: Options,
    wanted: Wanted,
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, need in zip((q, k, v), wanted, strict=True) if need]


_gradients.flops(
    lambda grad, q, k, v, cu_seqlens, output, logsumexp, options, wanted: (
        2 * _flops(q, k, v, cu_seqlens, options)
    )
)


def _narrowed(result: Tensor, like: Tensor) -> Tensor:
    """Without the columns that the kernel's inputs were widened by."""
    return (result if result.shape[2] == like.shape[2] else result[..., : like.shape[2]]).contiguous()
