// Norms of `rows` rows of `width` elements: normed * (offset + weight) + bias. Outputs are contiguous.
// An absent tensor should be given the dtype of `x`, since uniform dtypes are the fast case.
#pragma once

#include "runtime/cpu/types.h"

namespace polykernel::signature {

// With `total`, x plus any residual is stored there, and is what is normalised.
using norm_forward = void(Address x, Address residual, Address weight, Address bias,
                          Address out, Address total,
                          Index rows, Index width, Index x_stride, Index residual_stride,
                          Dtype x_dtype, Dtype residual_dtype, Dtype weight_dtype, Dtype bias_dtype,
                          Dtype out_dtype, Dtype total_dtype,
                          double eps, double offset, bool centred, bool rounds_first);

// `grad_total` is added to `dx`, which has the dtype of `x`; `d_weight` has that of `weight`. Each wanted
// parameter gradient needs float32 scratch memory for its `sums`, with one row of `sums_stride` elements (a
// multiple of 32) per `group_rows` rows of x.
using norm_backward = void(Address grad, Address grad_total, Address x, Address weight,
                           Address dx, Address d_weight, Address d_bias,
                           Address weight_sums, Address bias_sums,
                           Index rows, Index width, Index grad_stride, Index grad_total_stride,
                           Index x_stride, Index group_rows, Index sums_stride,
                           Dtype grad_dtype, Dtype grad_total_dtype, Dtype x_dtype, Dtype weight_dtype,
                           Dtype bias_dtype, double eps, double offset, bool centred, bool rounds_first);

}  // namespace polykernel::signature
