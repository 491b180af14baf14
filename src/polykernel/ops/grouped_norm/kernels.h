// Group norm of `samples` x `channels` x `positions`, and then SiLU if asked. With `channels_last` a row is a
// position's channels, and otherwise a channel's positions. The rows of `out` have no gaps.
#pragma once

#include "runtime/cpu/types.h"

namespace polykernel::signature {

// Without `grad`, it writes `statistics` (float32, a mean and an inverse deviation for each group) and the
// result. With it, `out` is the gradient of x, and each parameter's gradient has that parameter's dtype.
// Both scratch buffers are float32: `tables` is 6 x samples x channels, and `sums` is
// 2 x samples x splits x channels, where splits is 1, or with `channels_last` one for each `span` positions.
using group_norm = void(Address x, Address grad, Address weight, Address bias, Address statistics,
                        Address out, Address d_weight, Address d_bias, Address tables, Address sums,
                        Index samples, Index channels, Index positions, Index groups,
                        Index x_stride, Index grad_stride, Index span,
                        Dtype x_dtype, Dtype grad_dtype, Dtype weight_dtype, Dtype bias_dtype, Dtype out_dtype,
                        double eps, bool channels_last, bool silu);

}  // namespace polykernel::signature
