// Microscaling conversions of `planes` x `rows` x `width` numbers, each tensor with its own row stride.
// Blocks run along the rows, or `down` the columns of each plane. An element has `bits` bits, and the codes
// above `largest_code` are not finite.
#pragma once

#include "runtime/cpu/types.h"

namespace polykernel::signature {

using mx_quantize = void(Address numbers, Address values, Address scales, Index planes, Index rows,
                         Index width, Index numbers_stride, Index values_stride, Index scales_stride,
                         int down, Dtype dtype, int bits, int mantissa_bits, int largest_code, int scale_up,
                         int ties_away);

using mx_dequantize = void(Address numbers, Address values, Address scales, Index planes, Index rows,
                           Index width, Index numbers_stride, Index values_stride, Index scales_stride,
                           int down, Dtype dtype, int bits, int mantissa_bits, int largest_code,
                           int has_infinity);

}  // namespace polykernel::signature
