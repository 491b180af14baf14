"""The fused layers' GEMMs. On AMD with AVX-512, torch's oneDNN is about twice as fast as its MKL."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from ..._compat.tensors import onednn_linear
from ...runtime import cpu
from .conditions import is_ordinary_backward

# oneDNN generates code for each new shape, which a small product would not make up for.
LEAST_SIDE, LEAST_PRODUCTS = 64, 2**26


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.is_cpu and bias is None and _suits_onednn(x, weight):
        return onednn_linear(x, weight)
    return functional.linear(x, weight, bias)


def mm(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cpu and _suits_onednn(left, right.t()):
        return onednn_linear(left, right.t())
    return torch.mm(left, right)


def addmm_(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if left.is_cpu and _suits_onednn(left, right.t()):
        return total.add_(onednn_linear(left, right.t()))
    return total.addmm_(left, right)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    if not (x.dtype is weight.dtype is torch.float32 and weight.is_cpu and weight.dim() == 2):
        return False
    rows = x.shape[:-1].numel()
    is_large = min(rows, *weight.shape) >= LEAST_SIDE and rows * weight.numel() >= LEAST_PRODUCTS
    is_valid = x.shape[-1:] == weight.shape[1:] and x.layout is weight.layout is torch.strided
    if not (is_large and is_valid and onednn_is_faster() and torch.backends.mkldnn.enabled):
        return False
    # It has no derivative, and is fast only for a dense weight or its transpose.
    return (weight.is_contiguous() or weight.t().is_contiguous()) and is_ordinary_backward((x, weight))


@cache
def onednn_is_faster() -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(has_both and "avx512" in cpu.instruction_sets() and cpu.kernels().is_amd())
