// Activations over `rows` x `width` elements of one dtype, each tensor with its own row stride.
#pragma once

#include "runtime/cpu/types.h"

namespace polykernel {

// In the order of cpu.py.
enum class Activation : int { silu, gelu, gelu_tanh, gelu_quick, fatrelu, relu_squared, identity };

namespace signature {

// out = round(function(gate)) * up, or function(gate) without `up`. `out` may be the memory of an input.
using activation_forward = void(Address gate, Address up, Address out, Index rows, Index width,
                                Index gate_stride, Index up_stride, Index out_stride, Dtype dtype,
                                Activation function, double threshold);

// `up`, `d_gate`, `d_up` and `out`, which is forward's result, are optional.
using activation_backward = void(Address grad, Address gate, Address up, Address d_gate, Address d_up,
                                 Address out, Index rows, Index width, Index grad_stride,
                                 Index gate_stride, Index up_stride, Index d_gate_stride, Index d_up_stride,
                                 Index out_stride, Dtype dtype, Activation function, double threshold);

}  // namespace signature
}  // namespace polykernel
