"""fp32 functions for kernels: on a GPU the vendor's, as in eager PyTorch; in the interpreter, substitutes."""

import triton
import triton.language as tl
from triton.backends import backends
from triton.language.extra import libdevice

from .backends import interpreting

INTERPRETED = tl.constexpr(interpreting())
# Ascend's Triton maps no libdevice, and has no threads: it cannot load with a stride of zero.
ASCEND = tl.constexpr("ascend" in backends)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    if INTERPRETED or ASCEND:
        value = tl.exp(x)
    else:
        value = libdevice.exp(x)
    return value


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        value = (1.0 - 2.0 / (tl.exp(2.0 * x.to(tl.float64)) + 1.0)).to(tl.float32)
    elif ASCEND:
        value = branchless_tanh(x)
    else:
        value = libdevice.tanh(x)
    return value


@triton.jit
def branchless_tanh(x: tl.tensor) -> tl.tensor:
    """As accurate as `tanh` in half the instructions, but without eager's bits."""
    square = x * x
    near = _horner3(square, -0.00570493424, 0.0206390414, -0.0537397005, 0.133314416)
    near = tl.fma(tl.fma(near, square, -0.333332807) * square, x, x)
    far = tl.fma(1.0 / (tl.exp2(tl.abs(x) * 2.8853900817779268) + 1.0), -2.0, 1.0)
    return tl.where(tl.abs(x) <= 0.625, near, _with_sign(far, x))


@triton.jit
def coarse_sigmoid(x: tl.tensor) -> tl.tensor:
    """Well within fp16's last place. A division would spend more on checking its range than this takes."""
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def erf(x: tl.tensor) -> tl.tensor:
    """The error function, with the coefficients that CUDA 13 uses and so with eager's bits.

    Triton 3.6 bundles an older libdevice, whose polynomial differs for |x| > 1.003.
    """
    size, square = tl.abs(x), x * x
    near = _horner3(square, 8.4834945e-05, -0.00082130916, 0.005213489, -0.026868774)
    near = tl.fma(_horner3(square, near, 0.11284005, -0.37612665, 0.12837915), x, x)
    far = _horner3(size, 0.000112198715, -0.0013275252, 0.008396535, -0.040246584)
    far = 1.0 - tl.exp2(-tl.fma(_horner3(size, far, 0.15950431, 0.9129177, 0.62906003), size, size))
    return tl.where(size >= 1.00296, _with_sign(far, x), near)


@triton.jit
def coarse_normal_cdf(x: tl.tensor) -> tl.tensor:
    """`(1 + erf(x / sqrt(2))) / 2` well within fp16's last place, in half of erf's instructions.

    The polynomial is a falling minimax fit of the tail's logarithm, good to 2.6e-6 * (tail + 1e-4).
    """
    size = tl.abs(x)
    exponent = _horner3(size, -1.3e-06, 5.2435998e-05, -0.00087080952, 0.0083194936)
    exponent = _horner3(size, exponent, -0.053659706, -0.45869241, -1.1511829)
    tail = tl.exp2(tl.fma(exponent, size, -1.0))
    return tl.where(x < 0, tail, 1.0 - tail)


@triton.jit
def _with_sign(size: tl.tensor, x: tl.tensor) -> tl.tensor:
    sign = x.to(tl.int32, bitcast=True) & -(2**31)
    return (size.to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)


@triton.jit
def _horner3(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.fma(tl.fma(tl.fma(a, x, b), x, c), x, d)


@triton.jit
def divide(top: tl.tensor, bottom: tl.tensor) -> tl.tensor:
    """Two single numbers, correctly rounded. Ascend's compiler takes `div_rn` only for blocks."""
    if ASCEND:
        value = top / bottom
    else:
        value = tl.div_rn(top, bottom)
    return value


@triton.jit
def branchless_divide(top: tl.tensor, bottom: tl.tensor) -> tl.tensor:
    """`div_rn`'s value once it is rounded to half precision, but for the sign of zero. `bottom` is >= 1."""
    if INTERPRETED or ASCEND:
        value = tl.div_rn(top, bottom)
    else:
        root = tl.rsqrt(bottom)
        inverse = root * root
        rough = top * inverse
        value = tl.fma(tl.fma(-bottom, rough, top), inverse, rough)
        value = tl.where(value == value, value, rough)  # An infinity has no remainder.
    return value


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + left @ right`. fp32 keeps all its bits, as it does in PyTorch by default."""
    if INTERPRETED:
        # NumPy would multiply bf16's bits as integers, and sum fp32 in an order that varies with the CPU.
        left, right = left.to(tl.float32).to(tl.float64), right.to(tl.float32).to(tl.float64)
        total = (tl.dot(left, right, out_dtype=tl.float64) + total).to(tl.float32)
    elif left.dtype == tl.float32:
        # One running sum of all the terms would err more than the BLAS. The compiler folds a plain add in.
        total = tl.fma(tl.dot(left, right, input_precision="ieee"), 1.0, total)
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def round_to(x: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """The fp32 value that `x` would have after a store through `pointer`."""
    return x.to(pointer.dtype.element_ty).to(tl.float32)
