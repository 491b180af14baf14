// The documents of a batch, and the slots of their chunks as runtime/triton_documents.py numbers them.
#pragma once

#include "runtime/cpu/simd/vec.h"

namespace polykernel::POLYKERNEL_ISA {

struct Document {
  Index begin, end, slot;
};

// Without `cu_seqlens`, each row is one.
struct Documents {
  Address cu_seqlens;
  bool has_64_bits;
  Index length, chunk;

  // It lies within the row whatever `cu_seqlens` holds.
  Document operator[](Index number) const {
    if (!cu_seqlens) return {number * length, (number + 1) * length, number * divide_up(length, chunk)};
    const Index begin = bound(number);
    return {begin, bound(number + 1), begin / chunk + number};
  }

  Index bound(Index number) const {
    const Index given = has_64_bits ? reinterpret_cast<const std::int64_t*>(cu_seqlens)[number]
                                    : reinterpret_cast<const std::int32_t*>(cu_seqlens)[number];
    return given < 0 ? 0 : smaller(given, length);
  }
};

}  // namespace polykernel::POLYKERNEL_ISA
