#include "ops/adamw/kernels.h"

#include "runtime/cpu/simd/reduce.h"
#include "runtime/cpu/threads.h"

namespace polykernel::POLYKERNEL_ISA {
namespace {

POLYKERNEL_INLINE Floats roots(Floats x) {
  float lanes[kRegisterLanes];
  __builtin_memcpy(lanes, &x, sizeof x);
#pragma GCC unroll 1  // As a loop, it becomes one instruction.
  for (int lane = 0; lane < kRegisterLanes; ++lane) lanes[lane] = __builtin_sqrtf(lanes[lane]);
  __builtin_memcpy(&x, lanes, sizeof x);
  return x;
}

// The hash in reference.py.
POLYKERNEL_INLINE Bits random_bits(Bits x) {
  x = (x ^ x >> 16) * 0x21f0aaad;
  x = (x ^ x >> 15) * 0x735a2d97;
  return x ^ x >> 15;
}

// Rounds the elements that are numbered from `first` to a neighbour in bfloat16. NaNs stay, as in BFloat16.
class Dice {
 public:
  POLYKERNEL_INLINE explicit Dice(std::uint32_t first) {
    const Bits evens = __builtin_convertvector(lane_numbers().a, Bits) * 2 + first;
    evens_ = random_bits(evens), odds_ = random_bits(evens + 1);
  }
  POLYKERNEL_INLINE Vec round(Vec x, int shift) const { return {round(x.a, evens_ >> shift), round(x.b, odds_ >> shift)}; }

 private:
  static POLYKERNEL_INLINE Floats round(Floats x, Bits bits) { return Floats((Bits(x) + (bits & 0xffff)) & BFloat16::kHigh); }
  Bits evens_, odds_;
};

// Leaves the rounding to the store.
struct Nearest {
  POLYKERNEL_INLINE explicit Nearest(std::uint32_t) {}
  POLYKERNEL_INLINE Vec round(Vec x, int) const { return x; }
};

// Calls body(piece, tensor, begin, end) for each run.
template <class Body>
void for_each_run(const Index* table, Index count, Index chunks, Index chunk, const Body& body) {
  parallel_for(chunks, chunk, [=](Index first, Index last) {
    for (Index piece = first, tensor = 0; piece < last; ++piece) {
      while (tensor + 1 < count && table[tensor + 1] <= piece) ++tensor;
      const Index begin = (piece - table[tensor]) * chunk;
      body(piece, tensor, begin, smaller(begin + chunk, table[count + tensor]));
    }
  });
}

}  // namespace

void adamw(Address table_address, Address scale_address, Index count, Index lists, Index chunks, Index chunk,
           Dtype dtype, bool stochastic, Index seed, double decay, double beta1, double grad_weight, double beta2,
           double square_weight, double correction, double eps, double step_size) {
  const Index* table = reinterpret_cast<const Index*>(table_address);
  const float given = scale_address ? *reinterpret_cast<const float*>(scale_address) : 1.0f;
  const float scale = given == given ? given : __builtin_nanf("");  // Its low bits would carry in BFloat16.
  const auto update = [&](auto format, auto rounding) {
    using Elements = Array<decltype(format)>;
    for_each_run(table, count, chunks, chunk, [=](Index piece, Index tensor, Index begin, Index end) {
      const auto list = [&](Index row) { return Elements(row < lists ? table[(2 + row) * count + tensor] : 0, dtype); };
      const Elements param = list(0), grads = list(1), means = list(2), squares = list(3), largest = list(4);
      for_each_chunk(begin, end, [&](Chunk lanes) {
        const decltype(rounding) dice(seed + piece * chunk + lanes.start - begin);
        const Vec grad = grads.load(lanes) * scale;
        const Vec mean = fma(means.load(lanes), float(beta1), grad * float(grad_weight));
        Vec square = fma(squares.load(lanes), float(beta2), grad * float(square_weight) * grad);
        means.store(lanes, dice.round(mean, 8));
        squares.store(lanes, dice.round(square, 0));
        if (largest) largest.store(lanes, dice.round(square = at_least(square, largest.load(lanes)), 0));
        const Vec divisor = fma(Vec(roots(square.a), roots(square.b)), float(correction), float(eps));
        param.store(lanes, dice.round(fma(param.load(lanes), float(decay), mean * float(-step_size) / divisor), 16));
      });
    });
  };
  if (stochastic) return update(BFloat16(dtype), Dice(0));
  with_format(dtype, [&](auto format) { update(format, Nearest(0)); });
}

void chunk_squares(Address table_address, Address sums, Index count, Index chunks, Index chunk, Dtype dtype) {
  const Index* table = reinterpret_cast<const Index*>(table_address);
  with_format(dtype, [&](auto format) {
    using Format = decltype(format);
    for_each_run(table, count, chunks, chunk, [=](Index piece, Index tensor, Index begin, Index end) {
      const Array<Format> values = Array<Format>(table[2 * count + tensor], dtype) + begin;
      const auto mean = row_means<Format, 1>(end - begin, [&](Chunk lanes) {
        const Vec x = values.load(lanes);
        return Several<Vec, 1>{{x * x}};
      });
      reinterpret_cast<float*>(sums)[piece] = float(mean.items[0] * double(end - begin));
    });
  });
}

}  // namespace polykernel::POLYKERNEL_ISA
