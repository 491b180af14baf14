"""The dense GEMMs. They are torch's usual ones, except where those are slow on a CPU.

On AMD with AVX-512, its oneDNN is twice as fast in fp32 as its MKL. Half precision is several times slower
than fp32 on a processor with no instructions for it, so tiles of the operands are widened as they are needed.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from .._compat.tensors import onednn_has_instructions, onednn_linear
from ..runtime import backends, cpu
from ._context import autocast_dtype, needs_reference_backward, runs_directly

# oneDNN generates code for each new shape, which a small product would not make up for.
LEAST_SIDE, LEAST_PRODUCTS = 64, 2**24
# With fewer rows, widening a weight gains too little for its time and memory.
LEAST_WIDENED_SIDE, LEAST_WIDENED_PRODUCTS = 8, 2**20
TILE = 1536  # The longest side. Each of the few temporaries then has at most 9 MiB.
_HALVES = torch.bfloat16, torch.float16


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.is_cpu and weight.dim() == 2 and _serves(x, weight.t(), bias):
        return _product(x, weight.t(), bias)
    return functional.linear(x, weight, bias)


def mm(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cpu and _serves(left, right):
        return _product(left, right)
    return torch.mm(left, right)


def mm_into(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if left.is_cpu and _serves(left, right, bias, out):
        return _write(out, left, right, bias)
    return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)


def addmm_(total: Tensor, left: Tensor, right: Tensor, *, beta: int = 1, alpha: float = 1) -> Tensor:
    """`beta` is 1, or 0 to overwrite."""
    if left.is_cpu and _serves(left, right, None, total):
        return _write(total, left, right, total if beta else None, alpha)
    return total.addmm_(left, right, beta=beta, alpha=alpha)


def gains(rows: int, depth: int, columns: int, dtype: torch.dtype) -> bool:
    side, products = min(rows, depth, columns), rows * depth * columns
    if dtype is torch.float32:
        return side >= LEAST_SIDE and products >= LEAST_PRODUCTS and _prefers_onednn()
    return side >= LEAST_WIDENED_SIDE and products >= LEAST_WIDENED_PRODUCTS and is_slow(dtype)


def is_slow(dtype: torch.dtype) -> bool:
    """Whether torch would multiply in it more slowly than in fp32."""
    return dtype in _HALVES and not (torch.backends.mkldnn.enabled and onednn_has_instructions(dtype))


def _serves(left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> bool:
    """False too for what torch would refuse, cast or record. `left` may have more leading dimensions."""
    tensors = [each for each in (left, right, bias, out) if each is not None]
    if backends.forced == "reference" or not runs_directly(tensors) or needs_reference_backward(tensors):
        return False
    if not all(x.is_cpu and x.dtype is left.dtype and x.layout is torch.strided for x in tensors):
        return False
    if left.is_nested or right.dim() != 2 or left.shape[-1:] != right.shape[:1]:
        return False
    rows, (depth, columns) = left.shape[:-1].numel(), right.shape
    if not gains(rows, depth, columns, left.dtype) or (bias is not None and bias.shape != (columns,)):
        return False
    return autocast_dtype(left) in (None, left.dtype) if out is None else out.shape == (rows, columns)


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if left.dtype is torch.float32 and _is_dense(right):
        result = _by_onednn(left, right)
        return result if bias is None else result.add_(bias)
    result = left.new_empty(*left.shape[:-1], right.shape[1])
    _write(result.view(-1, right.shape[1]), left.reshape(-1, len(right)), right, bias)
    return result


def _write(out: Tensor, left: Tensor, right: Tensor, addend: Tensor | None, scale: float = 1) -> Tensor:
    """`scale * left @ right + addend`, summed in fp32 and rounded once. The addend may be `out`."""
    first, *others = _parts(len(right))
    with torch.autocast("cpu", enabled=False):
        for rows in _parts(len(left)):
            leading = _widened(left[rows, first])
            for columns in _parts(right.shape[1]):
                total = _multiply(leading, _widened(right[first, columns]))
                for depth in others:
                    total += _multiply(_widened(left[rows, depth]), _widened(right[depth, columns]))
                if scale != 1:
                    total *= scale
                if addend is not None:
                    total += addend.expand_as(out)[rows, columns]
                out[rows, columns] = total
    return out


def _parts(size: int) -> list[slice]:
    """Of about one length, in whole vectors."""
    count = -(-size // TILE)
    length = min(-(-size // (64 * count)) * 64, TILE)
    return [slice(start, start + length) for start in range(0, size, length)]


def _widened(x: Tensor) -> Tensor:
    """Dense, by rows or by columns as it was."""
    if x.dtype is torch.float32 and _is_dense(x):
        return x
    return torch.empty_like(x, dtype=torch.float32).copy_(x)


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    if gains(*left.shape, right.shape[1], torch.float32):  # type: ignore[call-arg]
        return _by_onednn(left, right)
    return torch.mm(left, right)


def _by_onednn(left: Tensor, right: Tensor) -> Tensor:
    result: Tensor = onednn_linear(left, right.t(), None, "none", [], "")
    return result.detach()  # It is a view, which as an autograd function's output could not be changed.


def _is_dense(x: Tensor) -> bool:
    """oneDNN is fast only for such a weight."""
    return x.is_contiguous() or x.t().is_contiguous()


def _prefers_onednn() -> bool:
    return bool(torch.backends.mkldnn.enabled) and onednn_is_faster()


@cache
def onednn_is_faster() -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return bool(has_both and has_avx512 and not cpu.missing() and cpu.kernels().is_amd())
