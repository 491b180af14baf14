// One pass takes two sums for each channel, and another writes the result. Between them, each group's terms go
// into tables with an entry for each sample's channel, so that both layouts have the same arithmetic.
#include "ops/grouped_norm/kernels.h"

#include "ops/norm/row.h"
#include "runtime/cpu/simd/math.h"
#include "runtime/cpu/threads.h"

namespace polykernel::POLYKERNEL_ISA {
namespace {

// Its lanes are in memory's order for every dtype, as those of the tables are.
using Rows = Matrix<AnyFormat>;
using Vector = Array<AnyFormat>;
using Pair = Several<Vec, 2>;

enum Table { kMean, kInverse, kGain, kBias, kMeanGrad, kProjection };

POLYKERNEL_INLINE Array<Float32> floats(const float* first) {
  return {reinterpret_cast<Address>(first), Dtype::float32};
}

template <bool Last>
struct Walk {
  Index samples, channels, positions, span;
  float *tables, *sums;

  Index splits() const { return Last ? divide_up(positions, span) : 1; }
  float* table(Table which) const { return tables + which * samples * channels; }
  float* partial(int which) const { return sums + which * samples * splits() * channels; }

  // Elements of one row, with their channels' entries in the tables.
  struct Place {
    const Walk& walk;
    Index row, entry;
    Chunk chunk;

    POLYKERNEL_INLINE Vec operator[](Table which) const {
      return Last ? floats(walk.table(which) + entry).load(chunk) : Vec(walk.table(which)[entry]);
    }
    POLYKERNEL_INLINE Vec of(const Rows& rows) const { return rows[row].load(chunk); }
  };

  template <class Body>
  void store(Rows out, const Body& body) const {
    const Index width = Last ? channels : positions;
    parallel_for(samples * (Last ? positions : channels), width, [=, walk = *this](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        const Index entry = Last ? row / walk.positions * walk.channels : row;
        for_each_chunk(0, width, [&](Chunk chunk) { out[row].store(chunk, body(Place{walk, row, entry, chunk})); });
      }
    });
  }

  // Prepares `mean` for both members of the Pair that `body` gives.
  template <class Body>
  void average(const Body& body) const {
    const Index count = samples * (Last ? splits() : channels);
    parallel_for(count, Last ? span * channels : positions, [=, walk = *this](Index begin, Index end) {
      for (Index item = begin; item < end; ++item) walk.average_one(item, body);
    });
  }

  template <class Body>
  POLYKERNEL_INLINE void average_one(Index item, const Body& body) const {
    if constexpr (Last) {
      const Index sample = item / splits(), first = item % splits() * span;
      const Array<Float32> totals[] = {floats(partial(0) + item * channels), floats(partial(1) + item * channels)};
      for (Index position = first; position < smaller(first + span, positions); ++position) {
        for_each_chunk(0, channels, [&](Chunk chunk) {
          const Pair terms = body(Place{*this, sample * positions + position, sample * channels, chunk});
          for (int i = 0; i < 2; ++i) {
            totals[i].store(chunk, position == first ? terms.items[i] : totals[i].load(chunk) + terms.items[i]);
          }
        });
      }
    } else {
      const auto terms = [&](Chunk chunk) { return body(Place{*this, item, item, chunk}); };
      const auto means = row_means<AnyFormat, 2>(positions, terms);
      for (int i = 0; i < 2; ++i) partial(i)[item] = float(means.items[i]);
    }
  }

  // What `average` has found for one channel of one sample.
  double mean(int which, Index entry) const {
    if (!Last) return partial(which)[entry];
    const float* first = partial(which) + entry / channels * splits() * channels + entry % channels;
    double total = 0;
    for (Index split = 0, count = splits(); split < count; ++split) total += first[split * channels];
    return total / double(positions);
  }

  // And for the `size` channels from `entry`, each times its gain if `weighted`.
  double group_mean(int which, Index entry, Index size, bool weighted) const {
    double total = 0;
    for (Index i = entry; i < entry + size; ++i) total += mean(which, i) * (weighted ? table(kGain)[i] : 1);
    return total / double(size);
  }

  void fill(Table which, Index entry, Index size, float value) const {
    for (Index i = entry; i < entry + size; ++i) table(which)[i] = value;
  }
};

POLYKERNEL_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }

// Groups far from zero are measured again, about their means.
template <bool Last>
void measure(const Walk<Last>& walk, Rows x, float* statistics, Index size, double eps) {
  walk.fill(kMean, 0, walk.samples * walk.channels, 0);
  for (int pass = 0, passes = 1; pass < passes; ++pass) {
    walk.average([x](const auto& place) {
      const Vec value = place.of(x) - place[kMean];
      return Pair{{value, value * value}};
    });
    for (Index group = 0, entry = 0; entry < walk.samples * walk.channels; ++group, entry += size) {
      const double mean = walk.group_mean(0, entry, size, false), square = walk.group_mean(1, entry, size, false);
      Statistics<true> found;
      if (found.moves_pivot(mean, square)) passes = 2;
      found.complete(mean, square, eps);
      statistics[2 * group] = float(walk.table(kMean)[entry] + mean);
      statistics[2 * group + 1] = found.scale;
      walk.fill(kMean, entry, size, statistics[2 * group]);
    }
  }
}

template <bool Last>
void sum_samples(const Walk<Last>& walk, int which, Vector out) {
  if (!out) return;
  for_each_chunk(0, walk.channels, [&](Chunk chunk) {
    float values[kLanes] = {};
    for (int i = 0; i < chunk.count; ++i) {
      double total = 0;
      for (Index sample = 0; sample < walk.samples; ++sample) {
        total += walk.mean(which, sample * walk.channels + chunk.start + i);
      }
      values[i] = float(total * double(walk.positions));
    }
    out.store(chunk, floats(values).load({0, kLanes}));
  });
}

}  // namespace

void group_norm(Address x_address, Address grad_address, Address weight, Address bias, Address statistics_address,
                Address out_address, Address d_weight, Address d_bias, Address tables, Address sums,
                Index samples, Index channels, Index positions, Index groups,
                Index x_stride, Index grad_stride, Index span,
                Dtype x_dtype, Dtype grad_dtype, Dtype weight_dtype, Dtype bias_dtype, Dtype out_dtype,
                double eps, bool channels_last, bool silu) {
  const Rows x(x_address, x_dtype, x_stride), grad(grad_address, grad_dtype, grad_stride);
  const Rows out(out_address, out_dtype, channels_last ? channels : positions);
  const Vector gains(weight, weight_dtype), shifts(bias, bias_dtype);
  float* const statistics = reinterpret_cast<float*>(statistics_address);
  const Index size = channels / groups;
  with_constant(channels_last, [&](auto last) {
    const Walk<decltype(last)::value> walk{
        samples, channels, positions, span, reinterpret_cast<float*>(tables), reinterpret_cast<float*>(sums)};
    if (!grad) measure(walk, x, statistics, size, eps);
    for (Index group = 0; group < samples * groups; ++group) {
      walk.fill(kMean, group * size, size, statistics[2 * group]);
      walk.fill(kInverse, group * size, size, statistics[2 * group + 1]);
    }
    for (Index entry = 0; entry < samples * channels; entry += channels) {
      for_each_chunk(0, channels, [&](Chunk chunk) {
        floats(walk.table(kGain) + entry).store(chunk, gains ? gains.load(chunk) : 1.0f);
        floats(walk.table(kBias) + entry).store(chunk, shifts ? shifts.load(chunk) : 0.0f);
      });
    }
    const auto normed = [x](const auto& place) { return (place.of(x) - place[kMean]) * place[kInverse]; };
    if (!grad) {
      return walk.store(out, [=](const auto& place) {
        const Vec affine = fma(normed(place), place[kGain], place[kBias]);
        return silu ? affine / (1.0f + exp(-affine)) : affine;
      });
    }
    const auto d_affine = [=](const auto& place, Vec value) {
      if (!silu) return place.of(grad);
      const Vec affine = fma(value, place[kGain], place[kBias]), share = sigmoid(affine);
      return place.of(grad) * fma(affine * (1.0f - share), share, share);
    };
    walk.average([=](const auto& place) {
      const Vec value = normed(place), incoming = d_affine(place, value);
      return Pair{{incoming, incoming * value}};
    });
    sum_samples(walk, 0, Vector(d_bias, bias_dtype));
    sum_samples(walk, 1, Vector(d_weight, weight_dtype));
    if (!out) return;
    for (Index entry = 0; entry < samples * channels; entry += size) {
      walk.fill(kMeanGrad, entry, size, float(walk.group_mean(0, entry, size, true)));
      walk.fill(kProjection, entry, size, float(walk.group_mean(1, entry, size, true)));
    }
    walk.store(out, [=](const auto& place) {
      const Vec value = normed(place), centred = d_affine(place, value) * place[kGain] - place[kMeanGrad];
      return fma(value, -place[kProjection], centred) * place[kInverse];
    });
  });
}

}  // namespace polykernel::POLYKERNEL_ISA
