// The list of kernels, and one table of them per instruction set.
#pragma once

#include "ops/activation/kernels.h"
#include "ops/clamped/kernels.h"
#include "ops/loss/kernels.h"
#include "ops/mx/kernels.h"
#include "ops/norm/kernels.h"
#include "ops/rope/kernels.h"

// Each name needs a function type `signature::name`, in its family's kernels.h, and a definition.
#define POLYKERNEL_FOR_EACH_KERNEL(DO) \
  DO(activation_forward)               \
  DO(activation_backward)              \
  DO(clamped_swiglu)                   \
  DO(mx_quantize)                      \
  DO(mx_dequantize)                    \
  DO(norm_forward)                     \
  DO(norm_backward)                    \
  DO(rope)                             \
  DO(token_losses)

namespace polykernel {

struct Kernels {
#define POLYKERNEL_FIELD(name) signature::name* name;
  POLYKERNEL_FOR_EACH_KERNEL(POLYKERNEL_FIELD)
#undef POLYKERNEL_FIELD
};

}  // namespace polykernel
