#include "ops/decode_attention/head.h"
#include "runtime/cpu/threads.h"

namespace polykernel::POLYKERNEL_ISA {
namespace {

using Head = float[kWidestHead];

__attribute__((noinline)) void widen(Array<AnyFormat> from, Index count, Head& to) {
  for_each_chunk(0, count, [&](Chunk chunk) { as_array(to).store(chunk, from.load(chunk)); });
}

void normalize(Head& head, Index dim, Array<AnyFormat> weight, double eps, float offset, bool rounds_first) {
  const Array<Float32> x = as_array(head);
  const auto squares = [&](Chunk chunk) { return Several<Vec, 1>{x.load(chunk) * x.load(chunk)}; };
  const float factor = float(1 / __builtin_sqrt(row_means<Float32, 1>(dim, squares).items[0] + eps));
  for_each_chunk(0, dim, [&](Chunk chunk) {
    const Vec normed = x.load(chunk) * factor, gain = weight.load(chunk) + offset;
    x.store(chunk, weight.round(rounds_first ? weight.round(normed) * weight.round(gain) : normed * gain));
  });
}

template <bool Interleaved>
void rotate(Head& x, const Head& cos, const Head& sin, Index width) {
  for (Index pair = 0; pair < width / 2; ++pair) {
    const Index i = Interleaved ? 2 * pair : pair, j = Interleaved ? i + 1 : i + width / 2;
    const float first = x[i], second = x[j];
    x[i] = first * cos[i] - second * sin[i];
    x[j] = second * cos[j] + first * sin[j];
  }
}

}  // namespace

void decode_store(Address x, Address weight, Address cos, Address sin, Address position, Address out, Index rows,
                  Index heads, Index dim, Index capacity, Index table_width, Index table_stride, Dtype x_dtype,
                  Dtype out_dtype, double eps, double offset, bool rounds_first, bool interleaved) {
  const Matrix<AnyFormat> inputs(x, x_dtype, dim), slots(out, out_dtype, dim);
  const Matrix<AnyFormat> cosines(cos, x_dtype, table_stride), sines(sin, x_dtype, table_stride);
  const Index slot = position_at(position) % capacity;
  parallel_for(rows, heads * dim, [=](Index begin, Index end) {
    Head head, row_cos, row_sin;
    for (Index row = begin; row < end; ++row) {
      widen(cosines[row], table_width, row_cos);
      widen(sines[row], table_width, row_sin);
      for (Index index = row * heads; index < (row + 1) * heads; ++index) {
        widen(inputs[index], dim, head);
        if (weight) normalize(head, dim, {weight, x_dtype}, eps, float(offset), rounds_first);
        (interleaved ? rotate<true> : rotate<false>)(head, row_cos, row_sin, table_width);
        for_each_chunk(0, dim, [&](Chunk chunk) {
          slots[index * capacity + slot].store(chunk, inputs[index].round(as_array(head).load(chunk)));
        });
      }
    }
  });
}

}  // namespace polykernel::POLYKERNEL_ISA
