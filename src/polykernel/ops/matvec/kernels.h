// A linear layer on a few rows, or the two of a gate. All tensors are contiguous.
#pragma once

#include "ops/activation/kernels.h"

namespace polykernel::signature {

// out = y + residual, or with a second layer function(y) * y2 + residual. Here y = x @ weight.T + bias, with
// operands and result rounded to `dtype`, plus scaling * narrow @ up.T. `narrow` is `rows` x `rank`. Only `x`,
// the first weight and `out` are required. An absent tensor should be given `dtype`.
using matvec = void(Address x, Address residual, Address out,
                    Address weight, Address bias, Address narrow, Address up,
                    Address weight2, Address bias2, Address narrow2, Address up2,
                    Index rows, Index width, Index height,
                    Index rank, double scaling, Index rank2, double scaling2,
                    Dtype dtype, Dtype x_dtype, Dtype weight_dtype, Dtype bias_dtype, Dtype adapter_dtype,
                    Dtype out_dtype, Activation function);

}  // namespace polykernel::signature
