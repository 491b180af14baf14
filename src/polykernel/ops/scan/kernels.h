// The gated delta rule and Mamba 2's scan, in the terms of reference.py.
#pragma once

#include "runtime/cpu/types.h"

namespace polykernel::signature {

// Without `grad` it writes `result` and `final`. With it, `final` is that state's gradient, `result` gets
// the gradient of `v`, and the others are float32: `d_q` and `d_k` for each of the values' heads, and
// `d_skip` for each document. Only q, k and v have strides, between their tokens.
//
// Both take `scratch` for each of `workers`, and backward `states` for each slot and head: see cpu.py.
using linear_attention = void(Address q, Address k, Address v, Address g, Address beta, Address skip,
                              Address initial, Address cu_seqlens, Address grad, Address final, Address result,
                              Address d_q, Address d_k, Address d_g, Address d_beta, Address d_skip,
                              Address d_initial, Address states, Address scratch,
                              Index documents, Index length, Index heads, Index group, Index dim,
                              Index value_dim, Index q_stride, Index k_stride, Index v_stride, Index workers,
                              Index scratch_stride, Dtype q_dtype, Dtype k_dtype, Dtype dtype, Dtype g_dtype,
                              Dtype beta_dtype, Dtype skip_dtype, Dtype initial_dtype, Dtype grad_dtype,
                              Dtype final_dtype, bool has_64_bits, bool has_delta, bool normalizes, double scale);

}  // namespace polykernel::signature
