// Walking over blocks, and moving their bytes.
#pragma once

#include "ops/mx/codes.h"
#include "runtime/cpu/simd/array.h"
#include "runtime/cpu/threads.h"

namespace polykernel::POLYKERNEL_ISA {

constexpr int kBlock = 32;

using Byte = std::uint8_t;
using Bytes = Byte __attribute__((vector_size(kRegisterLanes)));
using Shorts = std::uint16_t __attribute__((vector_size(2 * kRegisterLanes)));

// Both take the first `count` lanes, which may be none or more than all. Compilers make poor code of a
// conversion that skips the width in between.
POLYKERNEL_INLINE Ints load_lanes(const Byte* from, int count) {
  Bytes bytes{};
  if (count >= kRegisterLanes) {
    __builtin_memcpy(&bytes, from, kRegisterLanes);
  } else {
    Byte part[kRegisterLanes] = {};
    for (int lane = 0; lane < count; ++lane) part[lane] = from[lane];
    __builtin_memcpy(&bytes, part, kRegisterLanes);
  }
  return __builtin_convertvector(__builtin_convertvector(bytes, Shorts), Ints);
}

POLYKERNEL_INLINE void store_lanes(Byte* to, int count, Ints lanes) {
  const Bytes bytes = __builtin_convertvector(__builtin_convertvector(lanes, Shorts), Bytes);
  if (count >= kRegisterLanes) {
    __builtin_memcpy(to, &bytes, kRegisterLanes);
  } else {
    for (int lane = 0; lane < count; ++lane) to[lane] = bytes[lane];
  }
}

// Between the order of lanes that a format gives a chunk, and either the evens then the odds or memory's.
template <class Format, bool EvensFirst>
POLYKERNEL_INLINE Vec from_format(Vec x) {
  if constexpr (Format::kEvensThenOdds == EvensFirst) return x;
  return EvensFirst ? permute<EvensThenOdds>(x) : permute<Interleaved>(x);
}

template <class Format, bool EvensFirst>
POLYKERNEL_INLINE Vec to_format(Vec x) {
  if constexpr (Format::kEvensThenOdds == EvensFirst) return x;
  return EvensFirst ? permute<Interleaved>(x) : permute<EvensThenOdds>(x);
}

struct Tensors {
  Address numbers, values, scales;
  Index planes, rows, width, numbers_stride, values_stride, scales_stride;
  Dtype dtype;
};

// The part of a block of `count` numbers that starts at `start`.
POLYKERNEL_INLINE Chunk part_of(int count, int start) {
  return {start, count > start ? smaller(count - start, kLanes) : 0};
}

// Calls body(numbers, values, scale, count) for each block of `count` adjacent numbers.
template <class Format, int PerByte, class Body>
void for_each_block_along(const Tensors t, const Body& body) {
  const Index blocks = divide_up(t.width, kBlock);
  parallel_for(t.rows * blocks, kBlock, [=](Index first, Index last) {
    for (Index row = first / blocks, block = first % blocks; row * blocks < last; ++row, block = 0) {
      const auto numbers = Matrix<Format>(t.numbers, t.dtype, t.numbers_stride)[row];
      Byte* const values = reinterpret_cast<Byte*>(t.values) + row * t.values_stride;
      Byte* const scales = reinterpret_cast<Byte*>(t.scales) + row * t.scales_stride;
      const Index end = smaller(blocks, last - row * blocks), whole = smaller(end, t.width / kBlock);
      const auto convert = [&](int count) {
        body(numbers + block * kBlock, values + block * (kBlock / PerByte), scales + block, count);
      };
      for (; block < whole; ++block) convert(kBlock);
      if (block < end) convert(t.width % kBlock);
    }
  });
}

// Calls body(numbers, values, scales, rows, chunk) for each chunk of columns in each band of `rows` rows,
// which is a block high. All three are at the band's first row and column.
template <class Format, int PerByte, class Body>
void for_each_chunk_down(const Tensors t, const Body& body) {
  constexpr Index kPiece = 1024;  // columns; threads share wide bands in such pieces
  const Index bands = divide_up(t.rows, kBlock), pieces = divide_up(t.width, kPiece);
  parallel_for(t.planes * bands * pieces, kBlock * smaller(t.width, kPiece), [=](Index first, Index last) {
    for (Index item = first; item < last; ++item) {
      const Index band = item / pieces, plane = band / bands, row = band % bands * kBlock;
      const Index begin = item % pieces * kPiece;
      const Index values_row = plane * divide_up(t.rows, PerByte) + row / PerByte;
      const auto numbers = Matrix<Format>(t.numbers, t.dtype, t.numbers_stride)[plane * t.rows + row];
      Byte* const values = reinterpret_cast<Byte*>(t.values) + values_row * t.values_stride;
      Byte* const scales = reinterpret_cast<Byte*>(t.scales) + band * t.scales_stride;
      for_each_chunk(begin, smaller(begin + kPiece, t.width), [&](Chunk chunk) {
        body(numbers, values, scales, int(smaller<Index>(kBlock, t.rows - row)), chunk);
      });
    }
  });
}

}  // namespace polykernel::POLYKERNEL_ISA
