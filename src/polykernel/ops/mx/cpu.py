"""The conversions on the C++ kernels, whose arguments kernels.h describes."""

import math

from ...runtime.cpu.calls import call_kernel
from ...runtime.plan import Plan
from .layout import Conversion, Rounding


def run(plan: Plan, work: Conversion, rounding: Rounding) -> None:
    matrices, element = (work.numbers, work.values, work.scales), work.element
    sizes = work.planes, work.rows, work.width, *(matrix.stride for matrix in matrices), int(work.down)
    types = work.numbers.buffer.dtype, element.bits, element.mantissa_bits, element.largest_code
    kernel = "mx_quantize" if rounding else "mx_dequantize"
    options = map(int, rounding or [math.inf in element.specials])
    call_kernel(plan, kernel, [matrix.buffer for matrix in matrices], [*sizes, *types, *options])
