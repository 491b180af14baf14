#include "ops/matvec/kernels.h"

#include "ops/activation/functions.h"
#include "ops/matvec/products.h"
#include "runtime/cpu/threads.h"

namespace polykernel::POLYKERNEL_ISA {
namespace {

POLYKERNEL_INLINE Vec load_sums(const float* sums, Chunk band) {
  return Float32::load(reinterpret_cast<const char*>(sums), band.count);
}

struct Layer {
  Product base, adapter;
  Array<AnyFormat> bias;
  float scaling;

  __attribute__((noinline)) void outputs(Chunk band, Vec (&results)[kMostRows]) const {
    Sums sums;
    multiply(base, band, sums);
    const Vec offset = bias ? AnyFormat(base.dtype).round(bias.load(band)) : Vec(0.0f);
    for (Index row = 0; row < base.rows; ++row) {
      results[row] = AnyFormat(base.dtype).round(load_sums(sums[row], band) + offset);
    }
    if (!adapter.width) return;
    multiply(adapter, band, sums);
    for (Index row = 0; row < base.rows; ++row) results[row] = fma(load_sums(sums[row], band), scaling, results[row]);
  }
};

}  // namespace

void matvec(Address x, Address residual, Address out, Address weight, Address bias, Address narrow, Address up,
            Address weight2, Address bias2, Address narrow2, Address up2, Index rows, Index width, Index height,
            Index rank, double scaling, Index rank2, double scaling2, Dtype dtype, Dtype x_dtype,
            Dtype weight_dtype, Dtype bias_dtype, Dtype adapter_dtype, Dtype out_dtype, Activation function) {
  const auto layer = [&](Address weight, Address bias, Address narrow, Address up, Index rank, double scaling) {
    return Layer{{{x, x_dtype}, {weight, weight_dtype}, rows, width, dtype},
                 {{narrow, adapter_dtype}, {up, adapter_dtype}, rows, rank, adapter_dtype},
                 {bias, bias_dtype},
                 float(scaling)};
  };
  const Layer first = layer(weight, bias, narrow, up, rank, scaling);
  const Layer second = layer(weight2, bias2, narrow2, up2, rank2, scaling2);
  const Matrix<AnyFormat> results(out, out_dtype, height), residuals(residual, out_dtype, height);
  const AnyFormat format(out_dtype);
  parallel_for(divide_up(height, kLanes), kLanes * width, [=](Index begin, Index end) {
    for (Index start = begin * kLanes; start < end * kLanes; start += kLanes) {
      const Chunk band{start, int(smaller<Index>(kLanes, height - start))};
      Vec values[kMostRows], factors[kMostRows];
      first.outputs(band, values);
      if (weight2) second.outputs(band, factors);
      for (Index row = 0; row < rows; ++row) {
        Vec y = format.round(values[row]);
        if (weight2) {
          with_function<AnyFormat>(function, 0, [&](auto activation) { y = activation.value(y); });
          y = format.round(format.round(y) * format.round(factors[row]));
        }
        results[row].store(band, residuals ? y + residuals[row].load(band) : y);
      }
    }
  });
}

}  // namespace polykernel::POLYKERNEL_ISA
