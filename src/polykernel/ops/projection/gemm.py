"""The dense GEMMs. They are torch's usual ones, unless `cpu_gemm` has a faster way."""

import torch
from torch import Tensor
from torch.nn import functional

from . import cpu_gemm


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.is_cpu and weight.dim() == 2 and cpu_gemm.serves(x, weight.t(), bias):
        return cpu_gemm.product(x, weight.t(), bias)
    return functional.linear(x, weight, bias)


def mm(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cpu and cpu_gemm.serves(left, right):
        return cpu_gemm.product(left, right)
    return torch.mm(left, right)


def mm_into(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if left.is_cpu and cpu_gemm.serves(left, right, bias, out):
        return cpu_gemm.write(out, left, right, bias)
    return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)


def addmm_(total: Tensor, left: Tensor, right: Tensor, *, beta: int = 1, alpha: float = 1) -> Tensor:
    """`beta` is 1, or 0 to overwrite."""
    if left.is_cpu and cpu_gemm.serves(left, right, None, total):
        return cpu_gemm.write(total, left, right, total if beta else None, alpha)
    return total.addmm_(left, right, beta=beta, alpha=alpha)
