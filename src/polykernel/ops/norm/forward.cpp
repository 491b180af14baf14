// Two passes over each row, or three if it is centred and far from zero. Only the first misses the cache.
#include "ops/norm/kernels.h"
#include "ops/norm/row.h"
#include "runtime/cpu/threads.h"

namespace polykernel::POLYKERNEL_ISA {
namespace {

template <class Format, bool Centred>
struct Forward {
  Matrix<Format> x, residual, out, total;
  Gain<Format> gain;
  Array<Format> bias;
  Index width;
  double eps;

  // What is normalised, once `measure` has run.
  POLYKERNEL_INLINE Array<Format> source(Index row) const { return total ? total[row] : x[row]; }

  POLYKERNEL_INLINE Vec store_total(Index row, Chunk chunk) const {
    const Vec sum = residual ? total[row].round(x[row].load(chunk) + residual[row].load(chunk)) : x[row].load(chunk);
    total[row].store(chunk, sum);
    return sum;
  }

  Statistics<Centred> measure(Index row) const {
    Statistics<Centred> statistics;
    auto means = row_means<Format, 2>(width, [&](Chunk chunk) {
      const Vec value = total ? store_total(row, chunk) : x[row].load(chunk);
      return Several<Vec, 2>{{value, value * value}};
    });
    if (statistics.moves_pivot(means.items[0], means.items[1])) {
      means = row_means<Format, 2>(width, [&](Chunk chunk) {
        const Vec value = statistics.shifted(source(row).load(chunk));
        return Several<Vec, 2>{{value, value * value}};
      });
    }
    statistics.complete(Centred ? means.items[0] : 0, means.items[1], eps);
    return statistics;
  }

  void run(Index row) const {
    const Statistics<Centred> statistics = measure(row);
    const Array<Format> values = source(row);
    for_each_chunk(0, width, [&](Chunk chunk) {
      Vec value = statistics.normed(values.load(chunk));
      if (gain.weight) value = (gain.rounds_first ? values.round(value) : value) * gain.load(chunk);
      out[row].store(chunk, bias ? value + bias.load(chunk) : value);
    });
  }
};

}  // namespace

void norm_forward(Address x, Address residual, Address weight, Address bias, Address out, Address total,
                  Index rows, Index width, Index x_stride, Index residual_stride,
                  Dtype x_dtype, Dtype residual_dtype, Dtype weight_dtype, Dtype bias_dtype,
                  Dtype out_dtype, Dtype total_dtype,
                  double eps, double offset, bool centred, bool rounds_first) {
  const Dtype dtypes[] = {x_dtype, residual_dtype, weight_dtype, bias_dtype, out_dtype, total_dtype};
  with_common_format(dtypes, [&](auto format) {
    with_constant(centred, [&](auto is_centred) {
      const Forward<decltype(format), decltype(is_centred)::value> forward{
          {x, x_dtype, x_stride},
          {residual, residual_dtype, residual_stride},
          {out, out_dtype, width},
          {total, total_dtype, width},
          {{weight, weight_dtype}, float(offset), rounds_first},
          {bias, bias_dtype},
          width,
          eps};
      parallel_for(rows, width, [=](Index begin, Index end) {
        for (Index row = begin; row < end; ++row) forward.run(row);
      });
    });
  });
}

}  // namespace polykernel::POLYKERNEL_ISA
