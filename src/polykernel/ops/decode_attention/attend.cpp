#include "ops/decode_attention/head.h"
#include "runtime/cpu/simd/math.h"
#include "runtime/cpu/threads.h"

namespace polykernel::POLYKERNEL_ISA {
namespace {

constexpr int kBlock = 64;  // tokens whose weights are known at a time

// Which of one row's tokens count.
struct Real {
  Address address;
  Index width, bytes;

  bool operator[](Index token) const {
    if (!address) return true;
    if (token >= width) return false;
    char any = 0;
    for (Index i = 0; i < bytes; ++i) any |= reinterpret_cast<const char*>(address)[token * bytes + i];
    return any;
  }
};

// The softmax over the blocks so far. Its weights are relative to the `largest` score.
struct Softmax {
  float largest = -__FLT_MAX__, total = 0;

  // Turns the scores into weights, and gives the factor by which the earlier ones shrink.
  float add(float* scores, int count) {
    const Array<Float32> block = as_array(scores);
    const float before = largest;
    for (int i = 0; i < count; ++i) largest = scores[i] > largest ? scores[i] : largest;
    Vec sum = 0.0f;
    for_each_chunk(0, count, [&](Chunk chunk) {
      const Vec weights = exp(block.load(chunk) - largest);
      block.store(chunk, weights);
      sum = sum + within<Float32>(chunk, weights);
    });
    const float shrink = exp(Vec(before - largest)).a[0];
    total = total * shrink + sum_lanes(sum);
    return shrink;
  }
};

template <class Format>
struct Query {
  Array<Format> q, keys, values, out;
  Index dim, value_dim;
  float scale;

  // The cache may be wider than the products' operands.
  POLYKERNEL_INLINE Vec operand(Array<Format> from, Chunk chunk) const {
    return std::is_same_v<Format, AnyFormat> ? q.round(from.load(chunk)) : from.load(chunk);
  }

  POLYKERNEL_INLINE float score(Index slot) const {
    Vec sum = 0.0f;
    for_each_chunk(0, dim, [&](Chunk chunk) { sum = fma(q.load(chunk), operand(keys + slot * dim, chunk), sum); });
    return sum_lanes(sum) * scale;
  }

  // Over the tokens from `first` to `last`, which is always seen.
  void attend(Index first, Index last, Index capacity, Real real, Softmax softmax) const {
    Vec sums[kWidestHead / kLanes];
    for_each_chunk(0, value_dim, [&](Chunk chunk) { sums[chunk.start / kLanes] = 0.0f; });
    for (Index token = first, slot = first % capacity; token <= last;) {
      Index slots[kBlock];
      float weights[kBlock];
      int count = 0;
      for (; token <= last && count < kBlock; ++token, slot = slot + 1 < capacity ? slot + 1 : 0) {
        if (token == last || real[token]) slots[count++] = slot;
      }
      for (int i = 0; i < count; ++i) weights[i] = score(slots[i]);
      const float shrink = softmax.add(weights, count);
      for_each_chunk(0, value_dim, [&](Chunk chunk) {
        Vec sum = 0.0f;
        for (int i = 0; i < count; ++i) sum = fma(operand(values + slots[i] * value_dim, chunk), weights[i], sum);
        sums[chunk.start / kLanes] = fma(sums[chunk.start / kLanes], shrink, sum);
      });
    }
    // As in SDPA, scores that are all -inf give zeros.
    const float total = softmax.total == 0 ? 1 : softmax.total;
    for_each_chunk(0, value_dim, [&](Chunk chunk) { out.store(chunk, sums[chunk.start / kLanes] / total); });
  }
};

}  // namespace

void decode_attend(Address q, Address keys, Address values, Address position, Address real, Address sinks,
                   Address out, Index rows, Index heads, Index kv_heads, Index dim, Index value_dim, Index capacity,
                   Index window, Index real_width, Index real_bytes, Dtype dtype, Dtype keys_dtype,
                   Dtype values_dtype, Dtype sinks_dtype, double scale) {
  const Index last = position_at(position), seen = smaller(last + 1, window ? smaller(window, capacity) : capacity);
  with_common_format({dtype, keys_dtype, values_dtype}, [&](auto format) {
    using Format = decltype(format);
    const Matrix<Format> queries(q, dtype, dim), results(out, dtype, value_dim);
    const Matrix<Format> key_rings(keys, keys_dtype, capacity * dim);
    const Matrix<Format> value_rings(values, values_dtype, capacity * value_dim);
    parallel_for(rows * heads, seen * (dim + value_dim), [=](Index begin, Index end) {
      for (Index head = begin; head < end; ++head) {
        Softmax softmax;
        if (sinks) {
          float sink = AnyFormat(dtype).round(Array<AnyFormat>(sinks, sinks_dtype).load({head % heads, 1})).a[0];
          softmax.add(&sink, 1);
        }
        const Index ring = head / (heads / kv_heads);
        const Real tokens{real ? real + head / heads * real_width * real_bytes : 0, real_width, real_bytes};
        Query<Format>{queries[head], key_rings[ring], value_rings[ring], results[head], dim, value_dim, float(scale)}
            .attend(last + 1 - seen, last, capacity, tokens, softmax);
      }
    });
  });
}

}  // namespace polykernel::POLYKERNEL_ISA
