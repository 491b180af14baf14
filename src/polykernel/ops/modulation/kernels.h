// Modulation of `samples` x `tokens` rows of `width` elements, with a gate, scale and shift for each sample.
// Outputs are contiguous. An absent tensor should be given another's dtype: uniform ones are the fast case.
#pragma once

#include "runtime/cpu/types.h"

namespace polykernel::signature {

// With `gate`, x + gate * branch is stored in `total`, and takes the place of x.
// With `scale`, out = norm(x) * (offset + scale) + shift. `shift` has the dtype of `scale`.
using modulation_forward = void(Address x, Address branch, Address gate, Address scale, Address shift,
                                Address total, Address out,
                                Index samples, Index tokens, Index width,
                                Index x_sample, Index x_stride, Index branch_sample, Index branch_stride,
                                Index gate_stride, Index scale_stride, Index shift_stride,
                                Dtype x_dtype, Dtype branch_dtype, Dtype gate_dtype, Dtype scale_dtype,
                                Dtype total_dtype, Dtype out_dtype,
                                double eps, double offset, bool norms, bool centred);

// A vector's gradient has that vector's dtype, and needs float32 scratch memory for its `sums`: a row of
// `sums_stride` elements (a multiple of 32) for each `group_rows` tokens of each sample.
using modulation_backward = void(Address grad, Address grad_total, Address total, Address branch,
                                 Address gate, Address scale,
                                 Address d_total, Address d_branch, Address d_gate, Address d_scale, Address d_shift,
                                 Address gate_sums, Address scale_sums, Address shift_sums,
                                 Index samples, Index tokens, Index width,
                                 Index grad_sample, Index grad_stride, Index bypass_sample, Index bypass_stride,
                                 Index total_sample, Index total_stride, Index branch_sample, Index branch_stride,
                                 Index gate_stride, Index scale_stride, Index group_rows, Index sums_stride,
                                 Dtype grad_dtype, Dtype bypass_dtype, Dtype total_dtype, Dtype branch_dtype,
                                 Dtype gate_dtype, Dtype scale_dtype, Dtype d_total_dtype, Dtype d_branch_dtype,
                                 double eps, double offset, bool norms, bool centred);

}  // namespace polykernel::signature
