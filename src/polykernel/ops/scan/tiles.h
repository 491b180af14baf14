// Small float32 matrices in scratch memory, whose rows are padded to whole vectors.
#pragma once

#include "runtime/cpu/simd/reduce.h"

namespace polykernel::POLYKERNEL_ISA {

constexpr Index kPadding = 32;
static_assert(kPadding % kLanes == 0);

constexpr Index padded(Index width) { return divide_up(width, kPadding) * kPadding; }

struct Tile {
  float* data;
  Index width;  // Padded.

  POLYKERNEL_INLINE float& at(Index row, Index column) const { return data[row * width + column]; }
  POLYKERNEL_INLINE Vec load(Index row, Index column) const {
    return Float32::load(reinterpret_cast<char*>(&at(row, column)), kLanes);
  }
  POLYKERNEL_INLINE void store(Index row, Index column, Vec value) const {
    Float32::store(reinterpret_cast<char*>(&at(row, column)), kLanes, value);
  }

  // Sets each vector of the first `rows` to value(row, column).
  template <class Value>
  POLYKERNEL_INLINE void fill(Index rows, const Value& value) const {
    for (Index row = 0; row < rows; ++row) {
      for (Index column = 0; column < width; column += kLanes) store(row, column, value(row, column));
    }
  }

  // An absent source gives zeros.
  __attribute__((noinline)) void read(Matrix<AnyFormat> source, Index rows, Index columns) const {
    fill(rows, [&](Index row, Index column) {
      const int count = int(smaller<Index>(kLanes, columns - column));
      return source && count > 0 ? source[row].load({column, count}) : Vec(0.0f);
    });
  }
  __attribute__((noinline)) void write(Matrix<AnyFormat> target, Index rows, Index columns) const {
    for (Index row = 0; target && row < rows; ++row) {
      for_each_chunk(0, columns, [&](Chunk chunk) { target[row].store(chunk, load(row, chunk.start)); });
    }
  }

  __attribute__((noinline)) void transpose(Tile source, Index source_rows, Index rows) const {
    fill(rows, [](Index, Index) { return Vec(0.0f); });
    for (Index first = 0; first < source_rows; first += 8) {
      for (Index row = 0; row < rows; ++row) {
        for (Index column = first; column < smaller(first + 8, source_rows); ++column) {
          at(row, column) = source.at(column, row);
        }
      }
    }
  }
};

// Of one row of each, up to `columns`.
POLYKERNEL_INLINE float along(Tile x, Tile y, Index row, Index columns) {
  Vec sum = 0.0f;
  for_each_chunk(0, columns, [&](Chunk chunk) {
    sum = sum + within<Float32>(chunk, x.load(row, chunk.start) * y.load(row, chunk.start));
  });
  return sum_lanes(sum);
}

// The left operand of a product, which may be transposed since its elements are read one by one.
struct Left {
  const float* data;
  Index row_stride, stride;

  Left(Tile tile, bool transposed = false)
      : data(tile.data), row_stride(transposed ? 1 : tile.width), stride(transposed ? tile.width : 1) {}
};

template <int Rows>
POLYKERNEL_INLINE void multiply_rows(Tile out, Left left, Tile right, Index first, Index depth, float kept) {
  for (Index column = 0; column < out.width; column += kLanes) {
    Vec sums[Rows] = {};
    const float* factors = left.data + first * left.row_stride;
    for (Index inner = 0; inner < depth; ++inner, factors += left.stride) {
      const Vec vector = right.load(inner, column);
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) sums[i] = fma(factors[i * left.row_stride], vector, sums[i]);
    }
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      out.store(first + i, column, kept < 0 ? sums[i] : fma(out.load(first + i, column), kept, sums[i]));
    }
  }
}

// out = left @ right, plus `kept` times its old value unless that is negative.
inline __attribute__((noinline)) void multiply(Tile out, Left left, Tile right, Index rows, Index depth,
                                               float kept = -1) {
  constexpr int kRows = kRegisterBytes == 64 ? 8 : 4;  // Their sums fill half the registers.
  Index first = 0;
  for (; first + kRows <= rows; first += kRows) multiply_rows<kRows>(out, left, right, first, depth, kept);
  for (; first < rows; ++first) multiply_rows<1>(out, left, right, first, depth, kept);
}

}  // namespace polykernel::POLYKERNEL_ISA
