// One token's attention over a KV cache. All tensors are contiguous, with the shapes of __init__.py.
#pragma once

#include "runtime/cpu/types.h"

namespace polykernel::signature {

// out = x, normed if there is a `weight` and rotated if there are tables, whose rows are `table_stride` apart.
// These have the dtype of `x`. `out` has `capacity` slots for each head, and the position, if any, picks one.
using decode_store = void(Address x, Address weight, Address cos, Address sin, Address position, Address out,
                          Index rows, Index heads, Index dim, Index capacity, Index table_width,
                          Index table_stride, Dtype x_dtype, Dtype out_dtype, double eps, double offset,
                          bool rounds_first, bool interleaved);

// The cache has the new token already. `q` and `out` are in `dtype`. `real` has integers of `real_bytes`.
using decode_attend = void(Address q, Address keys, Address values, Address position, Address real,
                           Address sinks, Address out, Index rows, Index heads, Index kv_heads, Index dim,
                           Index value_dim, Index capacity, Index window, Index real_width, Index real_bytes,
                           Dtype dtype, Dtype keys_dtype, Dtype values_dtype, Dtype sinks_dtype, double scale);

}  // namespace polykernel::signature
