"""Between fp32 and the codes of elements and scales, with no type narrower than fp16.

A size is the bits of an absolute value. Sizes order as the values do, with NaN above infinity.
"""

import triton
import triton.language as tl

INFINITY = tl.constexpr(0x7F800000)
NAN = tl.constexpr(0x7FC00000)
NAN_SCALE = tl.constexpr(255)


@triton.jit
def size_of(x: tl.tensor) -> tl.tensor:
    return _bits(x) & 0x7FFFFFFF


@triton.jit
def scale_byte(block_size: tl.tensor, LARGEST: tl.constexpr, UP: tl.constexpr) -> tl.tensor:
    """The scale for a block whose largest number has this size. LARGEST is the largest element's size."""
    raised = tl.minimum(block_size, INFINITY)
    if UP:  # This carries into the exponent if the mantissa is above the largest element's.
        raised += 0x7FFFFF - LARGEST % 2**23
    byte = tl.maximum((raised >> 23) - (LARGEST // 2**23 - 127), 0)
    return tl.where(block_size < INFINITY, byte, NAN_SCALE)


@triton.jit
def encode(
    x: tl.tensor,
    byte: tl.tensor,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    BIAS: tl.constexpr,
    LARGEST: tl.constexpr,
    AWAY: tl.constexpr,
) -> tl.tensor:
    """The codes of `x` under the scales `byte`, in the low bytes. They are zero where the scale is NaN."""
    # All ones or zero. A mask that a block shares is cheaper than a choice for each element.
    finite = (byte - NAN_SCALE) >> 8
    ceiling, inverse = (LARGEST + ((byte - 127) << 23)) & finite, ((254 - byte) << 23) & finite
    size = _bits(_float(tl.minimum(size_of(x), ceiling)) * _float(inverse))
    if AWAY:  # It lifts a tie, and takes nothing else past one.
        size |= 1
    # Adding a number whose last place is the element's does the rounding, for subnormal elements too. That
    # number's own low bits count the codes below the exponent, so the sum's low bits are the code.
    field = tl.maximum(size >> 23, 128 - BIAS)
    anchor = field * (2**23 + 2**MANTISSA) + ((23 - MANTISSA) * 2**23 - (128 - BIAS) * 2**MANTISSA)
    return _bits(_float(size) + _float(anchor)) | ((_bits(x) >> (32 - BITS)) & (finite & 2 ** (BITS - 1)))


@triton.jit
def decode(
    code: tl.tensor, byte: tl.tensor, BITS: tl.constexpr, MANTISSA: tl.constexpr, BIAS: tl.constexpr
) -> tl.tensor:
    """The exact value of each code under the scales `byte`. A code's higher bits are ignored."""
    # In fp16's fields an element is right but for the bias, subnormals included. E5M2 is fp16's upper byte.
    magnitude = code & (2 ** (BITS - 1) - 1)
    half = (magnitude << (10 - MANTISSA)) | ((code << (16 - BITS)) & 0x8000)
    if BITS == 8 and MANTISSA == 3:
        half = tl.where(magnitude == 127, 0x7E00, half)
    number = half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    # The smallest scale is subnormal, so the factor that corrects the bias takes a half from it.
    first = tl.where(byte == NAN_SCALE, NAN, (tl.minimum(byte, 1) + (126 + 15 - BIAS)) << 23)
    return number * _float(first) * _float(tl.maximum(byte, 1) << 23)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)
