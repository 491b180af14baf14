// Only the first pass over a row misses the cache. The vectors' gradients are summed within fixed groups of a
// sample's rows and then across the groups, so the order of the additions does not depend on the threads.
#include "ops/modulation/kernels.h"

#include "ops/norm/row.h"
#include "runtime/cpu/threads.h"

namespace polykernel::POLYKERNEL_ISA {
namespace {

template <class Format>
struct Tokens {
  Array<Format> first;
  Index sample_stride, stride;

  POLYKERNEL_INLINE Array<Format> at(Index sample, Index token) const {
    return first + (sample * sample_stride + token * stride);
  }
};

struct Formula {
  double eps;
  bool norms, centred;
};

// Without a norm, these leave a value as it is. dx = (g - mean_g - normed * projection) * scale.
struct RowTerms {
  Statistics<true> statistics{0, 0, 1};
  float mean_g = 0, projection = 0;
};

// g(chunk) is the gradient of the normed value.
template <class Format, class Gradient>
POLYKERNEL_INLINE RowTerms measure(Array<Format> x, Index width, Formula formula, const Gradient& g) {
  RowTerms row;
  if (!formula.norms) return row;
  Several<double, 4> means;
  for (int pass = 0; pass < 2; ++pass) {
    means = row_means<Format, 4>(width, [&](Chunk chunk) {
      const Vec shifted = row.statistics.shifted(x.load(chunk)), incoming = g(chunk);
      return Several<Vec, 4>{{shifted, shifted * shifted, incoming, incoming * shifted}};
    });
    if (pass || !formula.centred || !row.statistics.moves_pivot(means.items[0], means.items[1])) break;
  }
  const double mean = formula.centred ? means.items[0] : 0, mean_g = formula.centred ? means.items[2] : 0;
  row.statistics.complete(mean, means.items[1], formula.eps);
  row.mean_g = float(mean_g);
  row.projection = float((means.items[3] - mean * mean_g) * row.statistics.scale);
  return row;
}

// Sums are whole vectors, with lanes in the order of the kernel's format.
POLYKERNEL_INLINE void accumulate(Array<Float32> sums, Chunk chunk, bool empty, Vec value) {
  const Chunk whole{chunk.start, kLanes};
  if (sums) sums.store(whole, empty ? value : sums.load(whole) + value);
}

template <class Format>
void sum_groups(Matrix<Float32> sums, Index samples, Index groups, Matrix<Format> out, Index width) {
  if (!out) return;
  parallel_for(samples, groups * width, [=](Index begin, Index end) {
    for (Index sample = begin; sample < end; ++sample) {
      for_each_chunk(0, width, [&](Chunk chunk) {
        out[sample].store(chunk, sum_down(sums, sample * groups, (sample + 1) * groups, chunk.start));
      });
    }
  });
}

}  // namespace

void modulation_forward(Address x, Address branch, Address gate, Address scale, Address shift,
                        Address total, Address out,
                        Index samples, Index tokens, Index width,
                        Index x_sample, Index x_stride, Index branch_sample, Index branch_stride,
                        Index gate_stride, Index scale_stride, Index shift_stride,
                        Dtype x_dtype, Dtype branch_dtype, Dtype gate_dtype, Dtype scale_dtype,
                        Dtype total_dtype, Dtype out_dtype,
                        double eps, double offset, bool norms, bool centred) {
  with_common_format({x_dtype, branch_dtype, gate_dtype, scale_dtype, total_dtype, out_dtype}, [&](auto format) {
    using Format = decltype(format);
    const Tokens<Format> inputs{{x, x_dtype}, x_sample, x_stride};
    const Tokens<Format> branches{{branch, branch_dtype}, branch_sample, branch_stride};
    const Matrix<Format> gates(gate, gate_dtype, gate_stride), scales(scale, scale_dtype, scale_stride);
    const Matrix<Format> shifts(shift, scale_dtype, shift_stride);
    const Matrix<Format> totals(total, total_dtype, width), outs(out, out_dtype, width);
    parallel_for(samples * tokens, width, [=](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        const Index sample = row / tokens, token = row % tokens;
        Array<Format> values = inputs.at(sample, token);
        if (gates) {
          const Array<Format> added = branches.at(sample, token);
          for_each_chunk(0, width, [&](Chunk chunk) {
            totals[row].store(chunk, fma(gates[sample].load(chunk), added.load(chunk), values.load(chunk)));
          });
          values = totals[row];
        }
        if (!scales) continue;
        const RowTerms terms = measure(values, width, {eps, norms, centred}, [](Chunk) { return Vec(0.0f); });
        const Gain<Format> gain{scales[sample], float(offset), true};
        for_each_chunk(0, width, [&](Chunk chunk) {
          const Vec normed = terms.statistics.normed(values.load(chunk)), factor = gain.load(chunk);
          outs[row].store(chunk, shifts ? fma(normed, factor, shifts[sample].load(chunk)) : normed * factor);
        });
      }
    });
  });
}

void modulation_backward(Address grad, Address grad_total, Address total, Address branch,
                         Address gate, Address scale,
                         Address d_total, Address d_branch, Address d_gate, Address d_scale, Address d_shift,
                         Address gate_sums, Address scale_sums, Address shift_sums,
                         Index samples, Index tokens, Index width,
                         Index grad_sample, Index grad_stride, Index bypass_sample, Index bypass_stride,
                         Index total_sample, Index total_stride, Index branch_sample, Index branch_stride,
                         Index gate_stride, Index scale_stride, Index group_rows, Index sums_stride,
                         Dtype grad_dtype, Dtype bypass_dtype, Dtype total_dtype, Dtype branch_dtype,
                         Dtype gate_dtype, Dtype scale_dtype, Dtype d_total_dtype, Dtype d_branch_dtype,
                         double eps, double offset, bool norms, bool centred) {
  const Index groups = divide_up(tokens, group_rows);
  const Matrix<Float32> for_gate(gate_sums, Dtype::float32, sums_stride);
  const Matrix<Float32> for_scale(scale_sums, Dtype::float32, sums_stride);
  const Matrix<Float32> for_shift(shift_sums, Dtype::float32, sums_stride);
  const Dtype dtypes[] = {grad_dtype, bypass_dtype, total_dtype,   branch_dtype,
                          gate_dtype, scale_dtype,  d_total_dtype, d_branch_dtype};
  with_common_format(dtypes, [&](auto format) {
    using Format = decltype(format);
    const Tokens<Format> grads{{grad, grad_dtype}, grad_sample, grad_stride};
    const Tokens<Format> bypasses{{grad_total, bypass_dtype}, bypass_sample, bypass_stride};
    const Tokens<Format> totals{{total, total_dtype}, total_sample, total_stride};
    const Tokens<Format> branches{{branch, branch_dtype}, branch_sample, branch_stride};
    const Matrix<Format> gates(gate, gate_dtype, gate_stride), scales(scale, scale_dtype, scale_stride);
    const Matrix<Format> d_totals(d_total, d_total_dtype, width), d_branches(d_branch, d_branch_dtype, width);
    parallel_for(samples * groups, smaller(group_rows, tokens) * width, [=](Index begin, Index end) {
      for (Index group = begin; group < end; ++group) {
        const Index sample = group / groups, first = group % groups * group_rows;
        const Gain<Format> gain{scales[sample], float(offset), true};
        for (Index token = first; token < smaller(first + group_rows, tokens); ++token) {
          const Array<Format> incoming = grads.at(sample, token), bypass = bypasses.at(sample, token);
          const Array<Format> values = totals.at(sample, token), added = branches.at(sample, token);
          const auto g = [&](Chunk chunk) { return incoming.load(chunk) * gain.load(chunk); };
          const RowTerms terms = measure(values, width, {eps, norms, centred}, g);
          const Index row = sample * tokens + token;
          for_each_chunk(0, width, [&](Chunk chunk) {
            Vec result = 0.0f;
            if (incoming) {
              const Vec normed = values ? terms.statistics.normed(values.load(chunk)) : 0.0f;
              result = g(chunk);
              if (norms) result = fma(normed, -terms.projection, result - terms.mean_g) * terms.statistics.scale;
              accumulate(for_scale[group], chunk, token == first, incoming.load(chunk) * normed);
              accumulate(for_shift[group], chunk, token == first, incoming.load(chunk));
            }
            if (bypass) result = result + bypass.load(chunk);
            if (d_totals) d_totals[row].store(chunk, result);
            if (d_branches) d_branches[row].store(chunk, result * gates[sample].load(chunk));
            if (added) accumulate(for_gate[group], chunk, token == first, result * added.load(chunk));
          });
        }
      }
    });
    sum_groups(for_gate, samples, groups, Matrix<Format>(d_gate, gate_dtype, width), width);
    sum_groups(for_scale, samples, groups, Matrix<Format>(d_scale, scale_dtype, width), width);
    sum_groups(for_shift, samples, groups, Matrix<Format>(d_shift, scale_dtype, width), width);
  });
}

}  // namespace polykernel::POLYKERNEL_ISA
