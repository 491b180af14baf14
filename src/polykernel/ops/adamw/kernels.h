// AdamW's update, and the norm, of `count` tensors of one dtype, cut into `chunks` runs of at most `chunk` elements.
#pragma once

#include "runtime/cpu/types.h"

namespace polykernel::signature {

// `table` has `2 + lists` rows of `count`: first chunks, sizes, and the addresses of the parameters, their
// gradients and their two or three moments. `scale` is one float, or absent. Only bfloat16 can be `stochastic`.
using adamw = void(Address table, Address scale, Index count, Index lists, Index chunks, Index chunk, Dtype dtype,
                   bool stochastic, Index seed, double decay, double beta1, double grad_weight, double beta2,
                   double square_weight, double correction, double eps, double step_size);

// Writes each run's sum of squares, as a float. `table` has one list.
using chunk_squares = void(Address table, Address sums, Index count, Index chunks, Index chunk, Dtype dtype);

}  // namespace polykernel::signature
