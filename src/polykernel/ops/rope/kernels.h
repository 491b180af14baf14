// Rotary embedding of one tensor, whose heads lie along three axes (i, j, k) with k innermost.
#pragma once

#include "runtime/cpu/types.h"

namespace polykernel::signature {

// Turns the first `rotary` elements of each head and copies the rest. The tables are `rotary` wide. Each
// tensor has a stride for each axis, which is 0 where it is broadcast. `transposed` gives the backward pass.
// If `alternating`, both elements of an interleaved pair take its first cosine and its second sine.
using rope = void(Address x, Address cos, Address sin, Address out,
                  Index size_i, Index size_j, Index size_k, Index head_size, Index rotary,
                  Index x_i, Index x_j, Index x_k, Dtype x_dtype,
                  Index cos_i, Index cos_j, Index cos_k, Dtype cos_dtype,
                  Index sin_i, Index sin_j, Index sin_k, Dtype sin_dtype,
                  Index out_i, Index out_j, Index out_k, Dtype out_dtype,
                  bool interleaved, bool transposed, bool alternating);

}  // namespace polykernel::signature
