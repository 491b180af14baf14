// The clamped SwiGLU over `rows` x `pairs` pairs of one dtype.
#pragma once

#include "runtime/cpu/types.h"

namespace polykernel::signature {

// Writes `result`. With `d_x`, which is contiguous, it instead reads the result's gradient from there.
using clamped_swiglu = void(Address x, Address result, Address d_x, Index rows, Index pairs, Index x_stride,
                            Index result_stride, Dtype dtype, double alpha, double limit);

}  // namespace polykernel::signature
