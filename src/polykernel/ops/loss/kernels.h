// The loss of `rows` rows of `width` logits, and its gradient. layout.py describes the arguments.
#pragma once

#include "runtime/cpu/types.h"

namespace polykernel::signature {

// Every target must be in range or ignored. `gradient` has the dtype of the logits, and may be them.
using token_losses = void(Address logits, Address d_losses, Address d_squares, Address d_entropies,
                          Address gradient, Address target, Address weight, Address losses, Address squares,
                          Address entropies, Address predictions, Address statistics,
                          Address means, Address collisions,
                          Index logits_stride, Index d_loss_stride, Index d_square_stride,
                          Index d_entropy_stride, Index gradient_stride, Index rows, Index width, Dtype dtype,
                          Index ignore_index, double smoothing, double scale, double softcap);

}  // namespace polykernel::signature
