#include "ops/mx/blocks.h"
#include "ops/mx/kernels.h"

namespace polykernel::POLYKERNEL_ISA {
namespace {

template <class Format, int PerByte>
void dequantize_along(const Tensors t, const Decoder decoder) {
  for_each_block_along<Format, PerByte>(t, [=](Array<Format> numbers, Byte* values, Byte* byte, int count) {
    const Decoder::Scale scale = decoder.scale(every(*byte));
    for (int start = 0; start < kBlock; start += kLanes) {
      const Chunk chunk = part_of(count, start);
      const Ints bytes = load_lanes(values + start / PerByte, chunk.count / PerByte);
      const Ints first = PerByte == 2 ? bytes & 15 : bytes;
      const Ints second =
          PerByte == 2 ? bytes >> 4 : load_lanes(values + start + kRegisterLanes, chunk.count - kRegisterLanes);
      const Vec x{decoder.number<PerByte == 1>(first, scale), decoder.number<PerByte == 1>(second, scale)};
      numbers.store(chunk, to_format<Format, PerByte == 2>(x));
    }
  });
}

template <class Format, int PerByte>
void dequantize_down(const Tensors t, const Decoder decoder) {
  for_each_chunk_down<Format, PerByte>(
      t, [=](Array<Format> numbers, Byte* values, Byte* scales, int rows, Chunk chunk) {
        const auto first = [&](Byte* row) { return load_lanes(row + chunk.start, chunk.count); };
        const auto second = [&](Byte* row) {
          return load_lanes(row + chunk.start + kRegisterLanes, chunk.count - kRegisterLanes);
        };
        const Decoder::Scale scale_a = decoder.scale(first(scales)), scale_b = decoder.scale(second(scales));
        for (int row = 0; row < rows; row += PerByte, values += t.values_stride) {
          const Ints a = first(values), b = second(values);
          for (int half = 0; half < PerByte; ++half) {
            constexpr int kCode = PerByte == 2 ? 15 : 255;
            const Vec x{decoder.number<PerByte == 1>(a >> 4 * half & kCode, scale_a),
                        decoder.number<PerByte == 1>(b >> 4 * half & kCode, scale_b)};
            (numbers + (row + half) * t.numbers_stride).store(chunk, to_format<Format, false>(x));
          }
        }
      });
}

}  // namespace

void mx_dequantize(Address numbers, Address values, Address scales, Index planes, Index rows, Index width,
                   Index numbers_stride, Index values_stride, Index scales_stride, int down, Dtype dtype,
                   int bits, int mantissa_bits, int largest_code, int has_infinity) {
  const Tensors t{numbers, values, scales, planes, rows, width, numbers_stride, values_stride, scales_stride, dtype};
  const Decoder decoder{{bits, mantissa_bits, largest_code}, has_infinity};
  with_format(dtype, [&](auto format) {
    with_constant(bits == 4, [&](auto packed) {
      using Format = decltype(format);
      constexpr int kPerByte = 1 + decltype(packed)::value;
      down ? dequantize_down<Format, kPerByte>(t, decoder) : dequantize_along<Format, kPerByte>(t, decoder);
    });
  });
}

}  // namespace polykernel::POLYKERNEL_ISA
