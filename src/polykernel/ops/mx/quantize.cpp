#include "ops/mx/blocks.h"
#include "ops/mx/kernels.h"
#include "runtime/cpu/simd/reduce.h"

namespace polykernel::POLYKERNEL_ISA {
namespace {

POLYKERNEL_INLINE void store_both(Byte* to, int count, Ints first, Ints second) {
  store_lanes(to, count, first);
  store_lanes(to + kRegisterLanes, count - kRegisterLanes, second);
}

template <class Format, int PerByte>
void quantize_along(const Tensors t, const Encoder encoder) {
  for_each_block_along<Format, PerByte>(t, [=](Array<Format> numbers, Byte* values, Byte* byte, int count) {
    Vec parts[kBlock / kLanes];
    Ints size{};
    for (int start = 0; start < kBlock; start += kLanes) {
      const Vec x = parts[start / kLanes] = numbers.load(part_of(count, start));
      size = most(size, most(size_of(x.a), size_of(x.b)));
    }
    const Floats no_nans = Floats(least(size, every(kInfinity)));
    const Ints scale = encoder.scale(Ints(Vec(largest_lane<kRegisterLanes / 2>({no_nans, no_nans})).a));
    *byte = scale[0];
    for (int start = 0; start < kBlock; start += kLanes) {
      const Vec x = from_format<Format, PerByte == 2>(parts[start / kLanes]);
      const Ints first = encoder.code(x.a, scale), second = encoder.code(x.b, scale);
      const int left = part_of(count, start).count;
      if constexpr (PerByte == 2) {
        store_lanes(values + start / 2, (left + 1) / 2, first | second << 4);
      } else {
        store_both(values + start, left, first, second);
      }
    }
  });
}

template <class Format, int PerByte>
void quantize_down(const Tensors t, const Encoder encoder) {
  for_each_chunk_down<Format, PerByte>(
      t, [=](Array<Format> numbers, Byte* values, Byte* scales, int rows, Chunk chunk) {
        Vec block[kBlock];
        Ints size_a{}, size_b{};
        for (int row = 0; row < kBlock; ++row) {
          const Vec x = row < rows ? (numbers + row * t.numbers_stride).load(chunk) : 0.0f;
          block[row] = from_format<Format, false>(x);
          size_a = most(size_a, size_of(block[row].a)), size_b = most(size_b, size_of(block[row].b));
        }
        const Ints scale_a = encoder.scale(size_a), scale_b = encoder.scale(size_b);
        store_both(scales + chunk.start, chunk.count, scale_a, scale_b);
        for (int row = 0; row < rows; row += PerByte) {
          Ints a{}, b{};
          for (int half = 0; half < PerByte; ++half) {
            a |= encoder.code(block[row + half].a, scale_a) << 4 * half;
            b |= encoder.code(block[row + half].b, scale_b) << 4 * half;
          }
          store_both(values + row / PerByte * t.values_stride + chunk.start, chunk.count, a, b);
        }
      });
}

}  // namespace

void mx_quantize(Address numbers, Address values, Address scales, Index planes, Index rows, Index width,
                 Index numbers_stride, Index values_stride, Index scales_stride, int down, Dtype dtype,
                 int bits, int mantissa_bits, int largest_code, int scale_up, int ties_away) {
  const Tensors t{numbers, values, scales, planes, rows, width, numbers_stride, values_stride, scales_stride, dtype};
  const Encoder encoder{{bits, mantissa_bits, largest_code}, scale_up, ties_away};
  with_format(dtype, [&](auto format) {
    with_constant(bits == 4, [&](auto packed) {
      using Format = decltype(format);
      constexpr int kPerByte = 1 + decltype(packed)::value;
      down ? quantize_down<Format, kPerByte>(t, encoder) : quantize_along<Format, kPerByte>(t, encoder);
    });
  });
}

}  // namespace polykernel::POLYKERNEL_ISA
