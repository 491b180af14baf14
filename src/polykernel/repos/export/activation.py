"""The functions of `kernels-community/activation`, which write into their first argument and return it."""

from collections.abc import Callable

import torch
from torch import Tensor

from ... import ops

__all__ = [
    "fatrelu_and_mul",
    "gelu",
    "gelu_and_mul",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh",
    "gelu_tanh_and_mul",
    "mul_and_silu",
    "silu",
    "silu_and_mul",
]


def _into(out: Tensor, function: Callable[..., Tensor], x: Tensor, *options: float) -> Tensor:
    if not (torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in (x, out))):
        return function(x, *options, out=out)
    # `out=` refuses autograd, but programs written for this interface expect the call to work.
    result = function(x, *options)
    if out.shape != result.shape:
        raise ValueError(f"out must have the result's shape, {tuple(result.shape)}; got {tuple(out.shape)}")
    return out.copy_(result)


def silu(out: Tensor, x: Tensor) -> Tensor:
    return _into(out, ops.silu, x)


def gelu(out: Tensor, x: Tensor) -> Tensor:
    return _into(out, ops.gelu, x)


def gelu_tanh(out: Tensor, x: Tensor) -> Tensor:
    return _into(out, ops.gelu_tanh, x)


def gelu_new(out: Tensor, x: Tensor) -> Tensor:
    return _into(out, ops.gelu_new, x)


def gelu_fast(out: Tensor, x: Tensor) -> Tensor:
    return _into(out, ops.gelu_fast, x)


def gelu_quick(out: Tensor, x: Tensor) -> Tensor:
    return _into(out, ops.gelu_quick, x)


def silu_and_mul(out: Tensor, x: Tensor) -> Tensor:
    return _into(out, ops.silu_and_mul, x)


def mul_and_silu(out: Tensor, x: Tensor) -> Tensor:
    return _into(out, ops.mul_and_silu, x)


def gelu_and_mul(out: Tensor, x: Tensor) -> Tensor:
    return _into(out, ops.gelu_and_mul, x)


def gelu_tanh_and_mul(out: Tensor, x: Tensor) -> Tensor:
    return _into(out, ops.gelu_tanh_and_mul, x)


def fatrelu_and_mul(out: Tensor, x: Tensor, threshold: float = 0.0) -> Tensor:
    return _into(out, ops.fatrelu_and_mul, x, threshold)
