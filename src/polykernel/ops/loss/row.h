// One row of logits: the pass that measures it, and the pass that writes its gradient.
#pragma once

#include "runtime/cpu/simd/math.h"
#include "runtime/cpu/simd/reduce.h"

namespace polykernel::POLYKERNEL_ISA {

constexpr float kInfinity = __builtin_inff();
constexpr float kVanished = -200;  // exp() of this is zero, and zero times this is not NaN

// Sums over the row, with e = exp(z - peak).
struct RowSums {
  float peak = -__FLT_MAX__;  // unlike -inf, it can be subtracted from a masked logit
  double total = 0;           // e
  double moment = 0;          // e * (z - peak)
  double weights = 0;         // weight
  double heights = 0;         // weight * (z - pivot)
  Index place = 0;            // of the first largest logit
  double pairs = 0;           // e * e
};

// dz = e * (level + tilt * (z - peak)) - spread * weight, less `own` at the target.
struct RowSlopes {
  float peak, level, tilt, spread, own;
  Index target;
};

// Without `Extras` there is no cap, smoothing or entropy.
template <class Format, bool Extras>
struct Row {
  Array<Format> logits;
  Array<Float32> weight;
  Index width;
  float scale, softcap;
  bool smoothed, predicts, averages;

  static constexpr Index kBlock = 32 * kLanes;

  struct Transformed {
    Vec z, slope;
  };

  POLYKERNEL_INLINE Transformed transform(Chunk chunk) const {
    const Vec z = logits.load(chunk) * scale;
    if (!Extras || softcap == 0) return {z, 1.0f};
    const Vec unit = tanh(z / softcap);
    return {unit * softcap, fma(-unit, unit, 1.0f)};
  }

  float z_at(Index column) const { return transform({column, 1}).z.a[0]; }

  POLYKERNEL_INLINE Vec class_weights(Chunk chunk) const {
    if (!weight) return 1.0f;
    return Format::kEvensThenOdds ? permute<EvensThenOdds>(weight.load(chunk)) : weight.load(chunk);
  }

  RowSums measure(float pivot) const {
    RowSums sums;
    float top = -kInfinity;
    Index top_block = 0;
    for (Index begin = 0; begin < width; begin += kBlock) {
      const Index end = smaller(begin + kBlock, width);
      add_block(begin, end, pivot, sums);
      if (const float found = predicts ? largest_key(begin, end) : top; found > top) top = found, top_block = begin;
    }
    if (predicts) {
      for (sums.place = top_block; key({sums.place, 1}).a[0] < top;) ++sums.place;
    }
    return sums;
  }

  void write_gradient(Array<Format> out, RowSlopes slopes) const {
    for_each_chunk(0, width, [&](Chunk chunk) {
      const auto [z, slope] = transform(chunk);
      const Vec below = z - slopes.peak;
      Vec dz = exp(below) * (Extras ? fma(at_least(below, kVanished), slopes.tilt, slopes.level) : slopes.level);
      if (Extras && smoothed) dz = dz - class_weights(chunk) * slopes.spread;
      if (const Index lane = slopes.target - chunk.start; __builtin_expect(0 <= lane && lane < kLanes, false)) {
        dz = if_at_most(abs(element_numbers<Format>() - float(lane)), 0.0f, dz - slopes.own, dz);
      }
      out.store(chunk, Extras ? dz * slope : dz);
    });
  }

 private:
  // The block is transformed once, into the nearest cache, where its maximum is known before its sum.
  POLYKERNEL_INLINE void add_block(Index begin, Index end, float pivot, RowSums& sums) const {
    Vec block[kBlock / kLanes], peaks = sums.peak, weights = 0.0f, heights = 0.0f;
    int count = 0;
    for_each_chunk(begin, end, [&](Chunk chunk) {
      const Vec z = transform(chunk).z;
      peaks = at_least(peaks, block[count++] = within<Format>(chunk, z, -kInfinity));
      if (Extras && (smoothed || averages)) {
        weights = weights + within<Format>(chunk, class_weights(chunk));
        heights = heights + within<Format>(chunk, (z - pivot) * class_weights(chunk));
      }
    });
    if (const float peak = largest_lane(peaks); peak > sums.peak) {
      const double drop = double(sums.peak) - peak, shrink = __builtin_exp(drop);
      sums.moment = shrink * (sums.moment + drop * sums.total);
      sums.total *= shrink;
      sums.pairs *= shrink * shrink;
      sums.peak = peak;
    }
    Vec total = 0.0f, moment = 0.0f, pairs = 0.0f;
    for (int index = 0; index < count; ++index) {
      const Vec below = block[index] - sums.peak, term = exp(below);
      total = total + term;
      if (Extras) moment = fma(term, at_least(below, kVanished), moment), pairs = fma(term, term, pairs);
    }
    sums.total += sum_lanes(total);
    if (Extras) {
      sums.moment += sum_lanes(moment);
      sums.pairs += sum_lanes(pairs);
      sums.weights += sum_lanes(weights);
      sums.heights += sum_lanes(heights);
    }
  }

  // As in argmax, NaN wins.
  POLYKERNEL_INLINE Vec key(Chunk chunk) const {
    const Vec logit = logits.load(chunk);
    return if_at_most(logit, kInfinity, logit, kInfinity);
  }

  POLYKERNEL_INLINE float largest_key(Index begin, Index end) const {
    Vec tops = -kInfinity;
    for_each_chunk(begin, end, [&](Chunk chunk) { tops = at_least(tops, within<Format>(chunk, key(chunk), -kInfinity)); });
    return largest_lane(tops);
  }
};

}  // namespace polykernel::POLYKERNEL_ISA
