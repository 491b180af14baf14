// A few rows times a band of a weight's rows, which is read from memory once and in order.
#pragma once

#include "runtime/cpu/simd/reduce.h"

namespace polykernel::POLYKERNEL_ISA {

constexpr int kMostRows = 16;  // MOST_ROWS of reference.py
constexpr int kCacheLine = 64;
// The hardware's own prefetching starts anew on each page, and so reaches only a part of the memory's rate.
constexpr int kPrefetchBytes = 4096;

using Sums = float[kMostRows][kLanes];

struct Operand {
  Address address;
  Dtype dtype;
};

// x @ weight.T, with both rounded to `dtype`.
struct Product {
  Operand x, weight;
  Index rows, width;
  Dtype dtype;
};

// Each sum has the same order in a tile of any shape.
template <class Format, int Rows, int Columns>
POLYKERNEL_INLINE void multiply_tile(const Product& of, Index row, Index column, float* sums) {
  const Matrix<Format> x(of.x.address, of.x.dtype, of.width), weight(of.weight.address, of.weight.dtype, of.width);
  const Format format(of.dtype);
  const auto rounded = [&](Vec value, Dtype from) {
    return std::is_same_v<Format, AnyFormat> && from != of.dtype ? format.round(value) : value;
  };
  const Index bytes = Format(of.weight.dtype).bytes(), step = Columns * kLanes * bytes;
  Address ahead = of.weight.address + (column + Columns) * of.width * bytes + kPrefetchBytes;
  Floats totals[Rows][Columns] = {};
  for_each_chunk(0, of.width, [&](Chunk chunk) __attribute__((always_inline)) {
    for (Index line = 0; line < step; line += kCacheLine) __builtin_prefetch(reinterpret_cast<char*>(ahead + line));
    ahead += step;
    Vec weights[Columns];
    for (int j = 0; j < Columns; ++j) weights[j] = rounded(weight[column + j].load(chunk), of.weight.dtype);
    for (int i = 0; i < Rows; ++i) {
      const Vec input = rounded(x[row + i].load(chunk), of.x.dtype);
      for (int j = 0; j < Columns; ++j) {
        totals[i][j] = native::fma(input.b, weights[j].b, native::fma(input.a, weights[j].a, totals[i][j]));
      }
    }
  });
  for (int i = 0; i < Rows; ++i) {
    for (int j = 0; j < Columns; ++j) {
      sums[i * kLanes + j] = sum_lanes<kRegisterLanes / 2>({totals[i][j], Floats{}});
    }
  }
}

template <class Format, int Columns>
POLYKERNEL_INLINE void multiply_columns(const Product& of, Index column, float* sums) {
  constexpr int kRows = kRegisterLanes >= 16 ? 4 : 2;  // as many as the registers hold
  Index row = 0;
  for (; row + kRows <= of.rows; row += kRows) {
    multiply_tile<Format, kRows, Columns>(of, row, column, sums + row * kLanes);
  }
  for (; row < of.rows; ++row) multiply_tile<Format, 1, Columns>(of, row, column, sums + row * kLanes);
}

template <class Format>
__attribute__((noinline)) void multiply_in(const Product of, Chunk band, Sums& sums) {
  constexpr int kColumns = 4;
  int done = 0;
  for (; done + kColumns <= band.count; done += kColumns) {
    multiply_columns<Format, kColumns>(of, band.start + done, sums[0] + done);
  }
  for (; done < band.count; ++done) multiply_columns<Format, 1>(of, band.start + done, sums[0] + done);
}

inline void multiply(const Product& of, Chunk band, Sums& sums) {
  with_common_format({of.dtype, of.x.dtype, of.weight.dtype},
                     [&](auto format) { multiply_in<decltype(format)>(of, band, sums); });
}

}  // namespace polykernel::POLYKERNEL_ISA
