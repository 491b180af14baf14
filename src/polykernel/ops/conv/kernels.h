// The causal convolution of `x` [documents' tokens, width], with `weight` [width, taps], at most 8 taps.
#pragma once

#include "runtime/cpu/types.h"

namespace polykernel::signature {

// Writes `result`. With `grad`, that is the gradient of `x`, and `parts` [slots, taps + 1, width] gets in
// float32 those of the taps and the bias over each chunk. All but `x` are contiguous.
using causal_conv1d = void(Address x, Address weight, Address bias, Address grad, Address result, Address parts,
                           Address cu_seqlens, Index documents, Index length, Index slots, Index chunk,
                           Index width, Index taps, Index x_stride, Dtype dtype, Dtype weight_dtype,
                           Dtype bias_dtype, Dtype grad_dtype, bool has_64_bits, bool silu);

}  // namespace polykernel::signature
