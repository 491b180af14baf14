#include "ops/clamped/kernels.h"

#include "runtime/cpu/simd/array.h"
#include "runtime/cpu/simd/math.h"
#include "runtime/cpu/threads.h"

namespace polykernel::POLYKERNEL_ISA {
namespace {

constexpr Index kPiece = 2048;  // pairs; threads share long rows in such pieces

// In the order of lanes that the format gives a chunk of results.
struct Pairs {
  Vec gate, linear;
};

// The elements of a chunk of pairs fill two chunks.
POLYKERNEL_INLINE Chunk first_half(Chunk pairs) { return {2 * pairs.start, smaller(2 * pairs.count, kLanes)}; }
POLYKERNEL_INLINE Chunk second_half(Chunk pairs) {
  return {2 * pairs.start + kLanes, 2 * pairs.count - first_half(pairs).count};
}

template <class Format>
POLYKERNEL_INLINE Pairs load_pairs(Array<Format> x, Chunk chunk) {
  Vec low = x.load(first_half(chunk)), high = x.load(second_half(chunk));
  if constexpr (Format::kEvensThenOdds) {
    return {permute<EvensThenOdds>({low.a, high.a}), permute<EvensThenOdds>({low.b, high.b})};
  } else {
    low = permute<EvensThenOdds>(low), high = permute<EvensThenOdds>(high);
    return {{low.a, high.a}, {low.b, high.b}};
  }
}

template <class Format>
POLYKERNEL_INLINE void store_pairs(Array<Format> x, Chunk chunk, Vec gate, Vec linear) {
  if constexpr (Format::kEvensThenOdds) {
    gate = permute<Interleaved>(gate), linear = permute<Interleaved>(linear);
    x.store(first_half(chunk), {gate.a, linear.a});
    x.store(second_half(chunk), {gate.b, linear.b});
  } else {
    x.store(first_half(chunk), permute<Interleaved>({gate.a, linear.a}));
    x.store(second_half(chunk), permute<Interleaved>({gate.b, linear.b}));
  }
}

}  // namespace

void clamped_swiglu(Address x_address, Address result_address, Address d_x_address, Index rows, Index pairs,
                    Index x_stride, Index result_stride, Dtype dtype, double wide_alpha, double wide_limit) {
  const float alpha = wide_alpha, limit = wide_limit;
  const Index pieces = divide_up(pairs, kPiece);
  with_format(dtype, [&](auto format) {
    using Format = decltype(format);
    with_constant(d_x_address != 0, [&](auto backward) {
      parallel_for(rows * pieces, 2 * smaller(pairs, kPiece), [=](Index first, Index last) {
        for (Index piece = first; piece < last; ++piece) {
          const Index row = piece / pieces, begin = piece % pieces * kPiece;
          const auto x = Matrix<Format>(x_address, dtype, x_stride)[row];
          const auto result = Matrix<Format>(result_address, dtype, result_stride)[row];
          const auto d_x = Matrix<Format>(d_x_address, dtype, 2 * pairs)[row];
          for_each_chunk(begin, smaller(begin + kPiece, pairs), [&](Chunk chunk) {
            const Pairs given = load_pairs(x, chunk);
            const Vec gate = at_most(given.gate, limit);
            const Vec factor = at_least(at_most(given.linear, limit), -limit) + 1.0f;
            const Vec odds = exp(gate * -alpha), sigmoid = 1.0f / (1.0f + odds);
            const Vec value = x.round(gate * sigmoid);
            if constexpr (!decltype(backward)::value) return result.store(chunk, value * factor);
            // 1 - sigmoid, which as a difference cancels where the sigmoid is near one.
            const Vec complement = if_at_most(odds, 1.0f, odds * sigmoid, 1.0f - sigmoid);
            const Vec grad = result.load(chunk), slope = fma(gate * complement, sigmoid * alpha, sigmoid);
            store_pairs(d_x, chunk, if_at_most(given.gate, limit, grad * factor * slope, 0.0f),
                        if_at_most(abs(given.linear), limit, grad * value, 0.0f));
          });
        }
      });
    });
  });
}

}  // namespace polykernel::POLYKERNEL_ISA
