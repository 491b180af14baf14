// Products and sums are not fused, so float32 results have the same bits as PyTorch's.
#include "ops/rope/kernels.h"

#include "runtime/cpu/simd/array.h"
#include "runtime/cpu/threads.h"

namespace polykernel::POLYKERNEL_ISA {
namespace {

// (x1, x2) becomes (-x2, x1) for each pair of neighbouring elements.
template <class Format>
POLYKERNEL_INLINE Vec quarter_turn(Vec x) {
  if constexpr (Format::kEvensThenOdds) return {-x.b, x.a};
  return permute<Across<1>>(x) * permute<Interleaved>(Vec(Vec(-1.0f).a, Vec(1.0f).a));
}

template <int Member>
struct OfPair {
  static constexpr unsigned source(int lane) { return lane / 2 * 2 + Member; }
};

// (x1, x2) becomes (x1, x1) or (x2, x2).
template <class Format, int Member>
POLYKERNEL_INLINE Vec repeated(Vec x) {
  if constexpr (Format::kEvensThenOdds) return Member ? Vec(x.b, x.b) : Vec(x.a, x.a);
  return permute<OfPair<Member>>(x);
}

template <class Format>
struct Head {
  Array<Format> x, cos, sin, out;

  void turn_neighbours(Index rotary, bool transposed, bool alternating) const {
    for_each_chunk(0, rotary, [&](Chunk chunk) {
      Vec value = x.load(chunk), c = cos.load(chunk), s = sin.load(chunk);
      if (alternating) c = repeated<Format, 0>(c), s = repeated<Format, 1>(s);
      out.store(chunk, transposed ? value * c - quarter_turn<Format>(value * s)
                                  : value * c + quarter_turn<Format>(value) * s);
    });
  }

  void turn_halves(Index rotary, bool transposed) const {
    for_each_chunk(0, rotary / 2, [&](Chunk first) {
      const Chunk second{first.start + rotary / 2, first.count};
      const Vec x1 = x.load(first), c1 = cos.load(first), s1 = sin.load(first);
      const Vec x2 = x.load(second), c2 = cos.load(second), s2 = sin.load(second);
      out.store(first, transposed ? x1 * c1 + x2 * s2 : x1 * c1 - x2 * s1);
      out.store(second, transposed ? x2 * c2 - x1 * s1 : x2 * c2 + x1 * s2);
    });
  }

  void copy(Index begin, Index end) const {
    for_each_chunk(begin, end, [&](Chunk chunk) { out.store(chunk, x.load(chunk)); });
  }
};

}  // namespace

void rope(Address x, Address cos, Address sin, Address out,
          Index size_i, Index size_j, Index size_k, Index head_size, Index rotary,
          Index x_i, Index x_j, Index x_k, Dtype x_dtype,
          Index cos_i, Index cos_j, Index cos_k, Dtype cos_dtype,
          Index sin_i, Index sin_j, Index sin_k, Dtype sin_dtype,
          Index out_i, Index out_j, Index out_k, Dtype out_dtype,
          bool interleaved, bool transposed, bool alternating) {
  with_common_format({x_dtype, cos_dtype, sin_dtype, out_dtype}, [&](auto format) {
    using Format = decltype(format);
    using Tensor = Array<Format>;
    parallel_for(size_i * size_j * size_k, head_size, [=](Index begin, Index end) {
      while (begin < end) {
        const Index i = begin / size_k / size_j, j = begin / size_k % size_j;
        for (Index k = begin % size_k; k < size_k && begin < end; ++k, ++begin) {
          const Head<Format> head{Tensor(x, x_dtype) + (i * x_i + j * x_j + k * x_k),
                                  Tensor(cos, cos_dtype) + (i * cos_i + j * cos_j + k * cos_k),
                                  Tensor(sin, sin_dtype) + (i * sin_i + j * sin_j + k * sin_k),
                                  Tensor(out, out_dtype) + (i * out_i + j * out_j + k * out_k)};
          interleaved ? head.turn_neighbours(rotary, transposed, alternating)
                      : head.turn_halves(rotary, transposed);
          head.copy(rotary, head_size);
        }
      }
    });
  });
}

}  // namespace polykernel::POLYKERNEL_ISA
