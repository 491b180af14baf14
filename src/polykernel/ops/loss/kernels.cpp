// Each row goes to one thread, whose second pass finds it in the cache. Scalars of a row are float64.
#include "ops/loss/kernels.h"

#include "ops/loss/row.h"
#include "runtime/cpu/threads.h"

namespace polykernel::POLYKERNEL_ISA {
namespace {

// One value for each row, of a tensor that may be absent.
template <class T>
struct Column {
  Address address;
  Index stride = 1;

  explicit operator bool() const { return address != 0; }
  T get(Index row) const { return address ? reinterpret_cast<const T*>(address)[row * stride] : T{}; }
  void set(Index row, T value) const {
    if (address) reinterpret_cast<T*>(address)[row * stride] = value;
  }
};

// A NaN whose payload rounding to bfloat16 cannot carry away.
float plain(double value) { return value == value ? float(value) : __builtin_nanf(""); }

template <class Format, bool Extras>
struct Losses {
  Matrix<Format> logits, gradient;
  Column<Index> target, predictions;
  Column<float> weight, losses, squares, entropies, statistics, means, collisions, d_losses, d_squares, d_entropies;
  Index width, ignore_index;
  double smoothing, scale, softcap;

  void run(Index index) const {
    const Index wanted = target.get(index);
    if (wanted == ignore_index) return skip(index);
    const Row<Format, Extras> row{logits[index],  {weight.address, Dtype::float32}, width, float(scale),
                                  float(softcap), smoothing != 0, bool(predictions), bool(means)};
    const double own = (1 - smoothing) * (weight ? weight.get(wanted) : 1), spread = smoothing / double(width);
    const RowSums sums = losses ? measure(row, index, wanted, own, spread) : recall(index);
    if (!gradient) return;
    const double d_loss = d_losses.get(index) * scale, tilt = -d_entropies.get(index) * scale / sums.total;
    double level = d_loss * (own + spread * sums.weights) - tilt * sums.moment;
    if (d_squares) level += 2 * scale * (sums.peak + __builtin_log(sums.total)) * d_squares.get(index);
    row.write_gradient(gradient[index], {sums.peak, plain(level / sums.total), plain(tilt), plain(d_loss * spread),
                                         plain(d_loss * own), wanted});
  }

  RowSums measure(const Row<Format, Extras>& row, Index index, Index wanted, double own, double spread) const {
    // Summed about a logit of the row, smoothing loses no digits to an offset that all share.
    const double chosen = row.z_at(wanted), pivot = chosen > -kInfinity ? chosen : 0;
    const RowSums sums = row.measure(float(pivot));
    const double log_total = __builtin_log(sums.total), log_sum = sums.peak + log_total;
    double loss = own * (sums.peak - chosen + log_total);
    if (smoothing != 0) loss += spread * (sums.weights * (sums.peak - pivot + log_total) - sums.heights);
    record(index, loss, log_sum * log_sum, log_total - sums.moment / sums.total, sums);
    means.set(index, float(pivot + sums.heights / double(width)));
    collisions.set(index, float(sums.pairs / (sums.total * sums.total)));
    return sums;
  }

  void record(Index index, double loss, double square, double entropy, const RowSums& sums) const {
    losses.set(index, float(loss));
    squares.set(index, float(square));
    entropies.set(index, float(entropy));
    predictions.set(index, sums.place);
    statistics.set(3 * index, sums.peak);
    statistics.set(3 * index + 1, float(sums.total));
    statistics.set(3 * index + 2, float(sums.weights));
  }

  RowSums recall(Index index) const {
    return {statistics.get(3 * index), statistics.get(3 * index + 1), 0, statistics.get(3 * index + 2)};
  }

  void skip(Index index) const {
    if (losses) record(index, 0, 0, 0, {0, 0, 0, 0, 0, -1});
    means.set(index, 0);
    collisions.set(index, 0);
    if (gradient) for_each_chunk(0, width, [&](Chunk chunk) { gradient[index].store(chunk, 0.0f); });
  }
};

}  // namespace

void token_losses(Address logits, Address d_losses, Address d_squares, Address d_entropies,
                  Address gradient, Address target, Address weight, Address losses, Address squares,
                  Address entropies, Address predictions, Address statistics,
                  Address means, Address collisions,
                  Index logits_stride, Index d_loss_stride, Index d_square_stride,
                  Index d_entropy_stride, Index gradient_stride, Index rows, Index width, Dtype dtype,
                  Index ignore_index, double smoothing, double scale, double softcap) {
  with_format(dtype, [&](auto format) {
    with_constant(softcap != 0 || smoothing != 0 || entropies != 0, [&](auto extras) {
      const Losses<decltype(format), decltype(extras)::value> work{
          {logits, dtype, logits_stride}, {gradient, dtype, gradient_stride},
          {target}, {predictions}, {weight}, {losses}, {squares}, {entropies}, {statistics}, {means}, {collisions},
          {d_losses, d_loss_stride}, {d_squares, d_square_stride}, {d_entropies, d_entropy_stride},
          width, ignore_index, smoothing, scale, softcap};
      parallel_for(rows, width, [=](Index begin, Index end) {
        for (Index row = begin; row < end; ++row) work.run(row);
      });
    });
  });
}

}  // namespace polykernel::POLYKERNEL_ISA
