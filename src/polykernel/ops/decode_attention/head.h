// What both kernels know of a head and of the ring.
#pragma once

#include "ops/decode_attention/kernels.h"
#include "runtime/cpu/simd/reduce.h"

namespace polykernel::POLYKERNEL_ISA {

constexpr int kWidestHead = 512;  // WIDEST_HEAD of cpu.py

// Never negative, so that its slot lies in the cache.
inline Index position_at(Address position) {
  const Index given = position ? *reinterpret_cast<const Index*>(position) : 0;
  return given < 0 ? 0 : given;
}

inline Array<Float32> as_array(float* values) { return {reinterpret_cast<Address>(values), Dtype::float32}; }

}  // namespace polykernel::POLYKERNEL_ISA
