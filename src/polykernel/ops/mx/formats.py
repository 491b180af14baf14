"""The formats of the OCP Microscaling Formats Specification, version 1.0, as data."""

import math
from dataclasses import dataclass

import torch

BLOCK = 32
"""How many elements share a scale."""
SCALE_BIAS, NAN_SCALE = 127, 255
SCALES = (*(2.0 ** (byte - SCALE_BIAS) for byte in range(NAN_SCALE)), math.nan)
"""What each scale byte stands for."""


@dataclass(frozen=True)
class Format:
    """An element is a sign bit, an exponent and a mantissa."""

    dtype: torch.dtype
    """Of the tensor that holds the elements."""
    bits: int
    mantissa_bits: int
    magnitudes: tuple[float, ...]
    """The finite ones, by their code."""
    specials: tuple[float, ...]
    """What the codes after those stand for."""

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def bias(self) -> int:
        return (1 << self.bits - self.mantissa_bits - 2) - 1

    @property
    def largest_code(self) -> int:
        return len(self.magnitudes) - 1

    @property
    def largest(self) -> float:
        return self.magnitudes[-1]

    @property
    def largest_exponent(self) -> int:
        return math.frexp(self.largest)[1] - 1


def _format(dtype: torch.dtype, exponent_bits: int, mantissa_bits: int, *specials: float) -> Format:
    steps, bias = 2**mantissa_bits, 2 ** (exponent_bits - 1) - 1
    fields = (divmod(code, steps) for code in range(2**exponent_bits * steps - len(specials)))
    magnitudes = tuple(
        ((exponent > 0) + mantissa / steps) * 2.0 ** (max(exponent, 1) - bias)
        for exponent, mantissa in fields
    )
    return Format(dtype, 1 + exponent_bits + mantissa_bits, mantissa_bits, magnitudes, specials)


FORMATS = {
    "mxfp4": _format(torch.uint8, 2, 1),
    "mxfp8_e4m3": _format(torch.float8_e4m3fn, 4, 3, math.nan),
    "mxfp8_e5m2": _format(torch.float8_e5m2, 5, 2, math.inf, math.nan, math.nan, math.nan),
}
