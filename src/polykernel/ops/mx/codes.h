// Between floats and the codes of elements and scales, one register at a time. triton_codes.py explains the
// arithmetic.
#pragma once

#include "runtime/cpu/simd/vec.h"

namespace polykernel::POLYKERNEL_ISA {

// Signed, because only AVX-512 compares unsigned lanes.
using Ints = std::int32_t __attribute__((vector_size(kRegisterBytes)));

constexpr int kMantissa = 23, kInfinity = 0x7f800000, kNan = 0x7fc00000, kNanScale = 255;

POLYKERNEL_INLINE Ints every(int value) { return value + Ints{}; }
POLYKERNEL_INLINE Ints least(Ints x, Ints y) { return x < y ? x : y; }
POLYKERNEL_INLINE Ints most(Ints x, Ints y) { return x > y ? x : y; }

// The bits of |x|. They order as the sizes do, with NaN above infinity.
POLYKERNEL_INLINE Ints size_of(Floats x) { return Ints(x) & 0x7fffffff; }

struct Element {
  int bits, mantissa_bits, largest_code;
  int normal_field;  // float32's exponent field for the smallest normal element
  int largest;       // as float32 bits

  Element(int all, int mantissa, int last)
      : bits(all),
        mantissa_bits(mantissa),
        largest_code(last),
        normal_field(129 - (1 << (all - mantissa - 2))),
        largest((last << (kMantissa - mantissa)) + ((normal_field - 1) << kMantissa)) {}
};

struct Encoder : Element {
  int scale_up, ties_away;

  // `block_size` is the size_of a block's largest number.
  POLYKERNEL_INLINE Ints scale(Ints block_size) const {
    const int headroom = scale_up ? ~largest & 0x7fffff : 0;
    const Ints field = (least(block_size, every(kInfinity)) + headroom) >> kMantissa;
    return block_size < kInfinity ? most(field - (largest >> kMantissa) + 127, Ints{}) : every(kNanScale);
  }

  POLYKERNEL_INLINE Ints code(Floats x, Ints scale) const {
    const Floats inverse = Floats(most(254 - scale, every(1)) << kMantissa);
    const Ints size = least(size_of(x * inverse), every(largest)) | ties_away;
    const Ints field = most(size >> kMantissa, every(normal_field));
    const Ints anchor =
        ((field + kMantissa - mantissa_bits) << kMantissa) + ((field - normal_field) << mantissa_bits);
    const Ints magnitude = Ints(Floats(size) + Floats(anchor)) & 0x7f;
    return (magnitude | (Ints(x) >> 31 & 1 << (bits - 1))) & (scale != kNanScale);
  }
};

struct Decoder : Element {
  int has_infinity;

  // Two factors, since the smallest scale is subnormal and so would slow every product.
  struct Scale {
    Floats first, second;
  };

  static POLYKERNEL_INLINE Scale scale(Ints byte) {
    const Ints first = byte == kNanScale ? every(kNan) : (least(byte, every(1)) + 126) << kMantissa;
    return {Floats(first), Floats(most(byte, every(1)) << kMantissa)};
  }

  template <bool HasSpecials>
  POLYKERNEL_INLINE Floats number(Ints code, Scale scale) const {
    const Ints magnitude = code & ((1 << (bits - 1)) - 1), smallest_normal = every(normal_field << kMantissa);
    // A subnormal is the normal number with its mantissa, less the leading one.
    const Ints raised = (magnitude << (kMantissa - mantissa_bits)) + smallest_normal;
    const Ints subnormal = Ints(Floats(raised) - Floats(smallest_normal));
    Ints size = magnitude < 1 << mantissa_bits ? subnormal : raised - (1 << kMantissa);
    if constexpr (HasSpecials) {
      const Ints special = magnitude > largest_code + has_infinity ? every(kNan) : every(kInfinity);
      size = magnitude > largest_code ? special : size;
    }
    return Floats(Bits(size) | Bits(code ^ magnitude) << (32 - bits)) * scale.first * scale.second;
  }
};

}  // namespace polykernel::POLYKERNEL_ISA
