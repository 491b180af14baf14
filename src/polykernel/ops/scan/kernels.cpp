// A thread takes one head of one document, a chunk at a time, with all its matrices in the cache. Within a
// chunk the values written follow by substitution, where a GPU multiplies by an inverse.
#include "ops/scan/kernels.h"

#include "ops/scan/tiles.h"
#include "runtime/cpu/documents.h"
#include "runtime/cpu/simd/math.h"
#include "runtime/cpu/threads.h"

namespace polykernel::POLYKERNEL_ISA {
namespace {

constexpr Index kChunk = 32;
constexpr float kEps = 1e-6f, kLeastGate = -128.0f;

// A tensor of [tokens, heads, dim].
struct ByHead {
  Address address;
  Dtype dtype;
  Index dim, stride;

  Matrix<AnyFormat> from(Index token, Index head) const {
    return {address ? address + (token * stride + head * dim) * AnyFormat(dtype).bytes() : 0, dtype, stride};
  }
  float value(Index token, Index head) const { return from(token, head)[0].load({0, 1}).a[0]; }
  void set(Index token, Index head, double value) const { from(token, head)[0].store({0, 1}, float(value)); }
};

struct Problem {
  ByHead q, k, v, g, beta, skip, grad, result, d_q, d_k, d_g, d_beta;
  Index group;
  bool has_delta, normalizes;
  float scale;
};

class Head {
 public:
  Head(const Problem& problem, Index head, float* scratch)
      : of_(problem), head_(head), dim_(problem.k.dim), value_dim_(problem.v.dim), free_(scratch),
        share_(problem.skip.address ? problem.skip.value(0, head) : 0) {}

  void forward(Index start, Index count) {
    prepare(start, count, true);
    multiply(output_, queries_, state, count_, dim_);
    scale(output_, output_, before_);
    multiply(output_, mixing_, written_, count_, count_, 1);
    if (of_.skip.address) add_share(output_, values_);
    output_.write(of_.result.from(start, head_), count_, value_dim_);
    advance();
  }

  void pass(Index start, Index count) {
    prepare(start, count, false);
    advance();
  }

  // `state` is the chunk's first, and `d_state` goes from its last one's gradient to that one's.
  void backward(Index start, Index count) {
    prepare(start, count, true);
    output_.read(of_.grad.from(start, head_), count_, value_dim_);
    value_gradients(start);
    square_gradients();
    key_gradients(start);
    // A gate's gradient is all that flows past it to later tokens.
    double passing = 0, behind = 0;
    for (Index row = 0; row < dim_; ++row) behind += along(state, d_state, row, value_dim_);
    behind *= before_[count_ - 1];
    for (Index i = 0; i < count_; ++i) passing += arriving_[i];
    for (Index i = 0; i < count_; ++i) {
      of_.d_g.set(start + i, head_, passing + behind);
      passing -= arriving_[i], behind += leaving_[i];
    }
    scale(spare_, output_, before_);
    multiply(d_state, {queries_, true}, spare_, dim_, count_, before_[count_ - 1]);
    if (of_.has_delta) multiply(d_state, {keys_, true}, d_errors_, dim_, count_, 1);
  }

 private:
  Tile take(Index rows, Index columns) {
    const Tile tile{free_, padded(columns)};
    free_ += rows * tile.width;
    return tile;
  }

  void scale(Tile out, Tile x, const float* factors, float sign = 1) const {
    out.fill(count_, [&](Index row, Index column) { return x.load(row, column) * (sign * factors[row]); });
  }

  void add_share(Tile out, Tile x) const {
    out.fill(count_, [&](Index row, Index at) { return fma(x.load(row, at), share_, out.load(row, at)); });
  }

  // Multiplies what is on or below the diagonal by the decays, and zeroes the rest.
  void decay(Tile square, float sign, bool has_diagonal) const {
    square.fill(count_, [&](Index row, Index column) {
      const Vec value = square.load(row, column) * decays_.load(row, column) * sign;
      return if_at_most(lane_numbers(), float(row - column - !has_diagonal), value, 0.0f);
    });
  }

  void read_heads(Tile out, const ByHead& source, Index start, float* norms) const {
    out.read(source.from(start, head_ / of_.group), count_, dim_);
    if (!of_.normalizes) return;
    for (Index i = 0; i < count_; ++i) norms[i] = 1 / __builtin_sqrtf(along(out, out, i, dim_) + kEps);
    scale(out, out, norms);
  }

  void prepare(Index start, Index count, bool has_queries) {
    count_ = count;
    double sums[kChunk], sum = 0;  // In float32, their differences would lose the small gates after a large one.
    for (Index i = 0; i < count; ++i) {
      const float gate = of_.g.value(start + i, head_);
      sums[i] = sum += gate < kLeastGate ? kLeastGate : gate;
      strength_[i] = of_.beta.value(start + i, head_);
      before_[i] = exp(Vec(float(sum))).a[0];
      for (Index j = 0; j < kChunk; ++j) decays_.at(i, j) = j < i ? float(sum - sums[j]) : 0.0f;
    }
    decays_.fill(count, [&](Index row, Index column) { return exp(decays_.load(row, column)); });
    read_heads(keys_, of_.k, start, k_norms_);
    values_.read(of_.v.from(start, head_), count, value_dim_);
    if (has_queries || of_.has_delta) transposed_.transpose(keys_, count, dim_);
    if (has_queries) {
      read_heads(queries_, of_.q, start, q_norms_);
      queries_.fill(count, [&](Index row, Index column) { return queries_.load(row, column) * of_.scale; });
      multiply(mixing_, queries_, transposed_, count, dim_);
      decay(mixing_, 1, true);
    }
    if (of_.has_delta) {
      multiply(overlaps_, keys_, transposed_, count, dim_);
      decay(overlaps_, -1, false);
      multiply(errors_, keys_, state, count, dim_);
    }
    written_.fill(count, [&](Index row, Index column) {
      Vec error = values_.load(row, column);
      if (of_.has_delta) {
        Vec known = errors_.load(row, column) * -before_[row];
        for (Index j = 0; j < row; ++j) known = fma(overlaps_.at(row, j), written_.load(j, column), known);
        error = error + known;
      }
      errors_.store(row, column, error);
      return error * strength_[row];
    });
  }

  const float* after() const { return &decays_.at(count_ - 1, 0); }

  void advance() {
    scale(spare_, written_, after());
    multiply(state, {keys_, true}, spare_, dim_, count_, before_[count_ - 1]);
  }

  // `output_` holds its gradient.
  void value_gradients(Index start) {
    multiply(spare_, keys_, d_state, count_, dim_);
    scale(spare_, spare_, after());
    for (Index i = 0; i < count_; ++i) leaving_[i] = along(spare_, written_, i, value_dim_);
    multiply(spare_, {mixing_, true}, output_, count_, count_, 1);
    for (Index row = count_ - 1; row >= 0; --row) {
      for (Index column = 0; column < spare_.width; column += kLanes) {
        Vec later = 0.0f;
        for (Index i = row + 1; of_.has_delta && i < count_; ++i) {
          later = fma(overlaps_.at(i, row), d_errors_.load(i, column), later);
        }
        spare_.store(row, column, later = later + spare_.load(row, column));
        d_errors_.store(row, column, later * strength_[row]);
      }
      of_.d_beta.set(start + row, head_, along(spare_, errors_, row, value_dim_));
      d_share += of_.skip.address ? along(output_, values_, row, value_dim_) : 0;
    }
    spare_.fill(count_, [&](Index row, Index column) { return d_errors_.load(row, column); });
    if (of_.skip.address) add_share(spare_, output_);
    spare_.write(of_.result.from(start, head_), count_, value_dim_);
  }

  // Those of the products of queries and keys, and of keys and keys.
  void square_gradients() {
    transposed_.transpose(written_, count_, value_dim_);
    multiply(d_scores_, output_, transposed_, count_, value_dim_);
    if (of_.has_delta) multiply(d_overlaps_, d_errors_, transposed_, count_, value_dim_);
    for (Index i = 0; i < count_; ++i) {
      arriving_[i] = 0;
      for (Index j = 0; j < i; ++j) {
        double flow = d_scores_.at(i, j) * mixing_.at(i, j);
        if (of_.has_delta) flow += d_overlaps_.at(i, j) * overlaps_.at(i, j);
        arriving_[i] += flow, arriving_[j] -= flow;
      }
    }
    decay(d_scores_, 1, true);
    if (!of_.has_delta) return;
    decay(d_overlaps_, -1, false);
    for (Index i = 0; i < count_; ++i) {
      for (Index j = 0; j < i; ++j) d_overlaps_.at(j, i) = d_overlaps_.at(i, j);
    }
  }

  // It leaves in `d_errors_` the gradient of the keys' product with the state.
  void key_gradients(Index start) {
    flipped_.transpose(state, dim_, value_dim_);
    scale(spare_, output_, before_);
    multiply(d_heads_, spare_, flipped_, count_, value_dim_);
    for (Index i = 0; i < count_; ++i) arriving_[i] += along(d_heads_, queries_, i, dim_);
    multiply(d_heads_, d_scores_, keys_, count_, count_, 1);
    write_heads(of_.d_q, start, of_.q, q_norms_, of_.scale);
    if (of_.has_delta) {
      scale(d_errors_, d_errors_, before_, -1);
      multiply(d_heads_, d_errors_, flipped_, count_, value_dim_);
      for (Index i = 0; i < count_; ++i) arriving_[i] += along(d_heads_, keys_, i, dim_);
      multiply(d_heads_, d_overlaps_, keys_, count_, count_, 1);
    }
    multiply(d_heads_, {d_scores_, true}, queries_, count_, count_, of_.has_delta ? 1 : -1);
    flipped_.transpose(d_state, dim_, value_dim_);
    scale(spare_, written_, after());
    multiply(d_heads_, spare_, flipped_, count_, value_dim_, 1);
    write_heads(of_.d_k, start, of_.k, k_norms_, 1);
  }

  // Takes `d_heads_` back through the factor and the norm.
  void write_heads(const ByHead& target, Index start, const ByHead& source, float* norms, float factor) {
    if (of_.normalizes) read_heads(units_, source, start, norms);
    for (Index row = 0; row < count_; ++row) {
      const float parallel = of_.normalizes ? along(d_heads_, units_, row, dim_) : 0;
      for (Index column = 0; column < d_heads_.width; column += kLanes) {
        Vec value = d_heads_.load(row, column);
        if (of_.normalizes) value = fma(units_.load(row, column), -parallel, value) * norms[row];
        d_heads_.store(row, column, value * factor);
      }
    }
    d_heads_.write(target.from(start, head_), count_, dim_);
  }

  const Problem& of_;
  const Index head_, dim_, value_dim_;
  float* free_;
  const float share_;
  Index count_ = 0;
  float strength_[kChunk], before_[kChunk], q_norms_[kChunk], k_norms_[kChunk];
  double arriving_[kChunk], leaving_[kChunk];
  // cpu.py adds up their sizes. The overlaps are negated.
  const Tile queries_ = take(kChunk, dim_), keys_ = take(kChunk, dim_), units_ = take(kChunk, dim_),
             d_heads_ = take(kChunk, dim_);
  const Tile values_ = take(kChunk, value_dim_), errors_ = take(kChunk, value_dim_),
             written_ = take(kChunk, value_dim_), output_ = take(kChunk, value_dim_),
             d_errors_ = take(kChunk, value_dim_), spare_ = take(kChunk, value_dim_);
  const Tile decays_ = take(kChunk, kChunk), mixing_ = take(kChunk, kChunk), overlaps_ = take(kChunk, kChunk),
             d_scores_ = take(kChunk, kChunk), d_overlaps_ = take(kChunk, kChunk);
  const Tile transposed_ = take(dim_ + value_dim_, kChunk), flipped_ = take(value_dim_, dim_);

 public:
  const Tile state = take(dim_, value_dim_), d_state = take(dim_, value_dim_);
  double d_share = 0;
};

}  // namespace

void linear_attention(Address q, Address k, Address v, Address g, Address beta, Address skip, Address initial,
                      Address cu_seqlens, Address grad, Address final, Address result, Address d_q, Address d_k,
                      Address d_g, Address d_beta, Address d_skip, Address d_initial, Address states,
                      Address scratch, Index count, Index length, Index heads, Index group, Index dim,
                      Index value_dim, Index q_stride, Index k_stride, Index v_stride, Index workers,
                      Index scratch_stride, Dtype q_dtype, Dtype k_dtype, Dtype dtype, Dtype g_dtype,
                      Dtype beta_dtype, Dtype skip_dtype, Dtype initial_dtype, Dtype grad_dtype,
                      Dtype final_dtype, bool has_64_bits, bool has_delta, bool normalizes, double scale) {
  constexpr Dtype kWide = Dtype::float32;
  const Index keys = heads * dim, values = heads * value_dim;
  const Problem problem{{q, q_dtype, dim, q_stride},     {k, k_dtype, dim, k_stride},
                        {v, dtype, value_dim, v_stride}, {g, g_dtype, 1, heads},
                        {beta, beta_dtype, 1, heads},    {skip, skip_dtype, 1, heads},
                        {grad, grad_dtype, value_dim, values}, {result, dtype, value_dim, values},
                        {d_q, kWide, dim, keys},         {d_k, kWide, dim, keys},
                        {d_g, kWide, 1, heads},          {d_beta, kWide, 1, heads},
                        group, has_delta, normalizes, float(scale)};
  const Documents documents{cu_seqlens, has_64_bits, length, kChunk};
  const auto matrix = [=](Address address, Dtype type, Index number) {
    return ByHead{address, type, 0, value_dim}.from(number * dim, 0);
  };
  const Index work = (cu_seqlens ? length : count * length) * heads * (dim + value_dim);
  parallel_for(workers, divide_up(work, workers), [=](Index first, Index last) {
    for (Index worker = first; worker < last; ++worker) {
      for (Index item = worker; item < count * heads; item += workers) {
        const Document document = documents[item / heads];
        const Index head = item % heads, chunks = divide_up(document.end - document.begin, kChunk);
        const auto start = [&](Index chunk) { return document.begin + chunk * kChunk; };
        const auto size = [&](Index chunk) { return smaller(kChunk, document.end - start(chunk)); };
        const auto kept = [&](Index chunk) {
          return matrix(states, kWide, (document.slot + chunk) * heads + head);
        };
        Head own(problem, head, reinterpret_cast<float*>(scratch) + first * scratch_stride);
        own.state.read(matrix(initial, initial_dtype, item), dim, value_dim);
        if (!grad) {
          for (Index chunk = 0; chunk < chunks; ++chunk) own.forward(start(chunk), size(chunk));
          own.state.write(matrix(final, final_dtype, item), dim, value_dim);
          continue;
        }
        for (Index chunk = 0; chunk + 1 < chunks; ++chunk) {
          own.state.write(kept(chunk), dim, value_dim);
          own.pass(start(chunk), kChunk);
        }
        own.d_state.read(matrix(final, final_dtype, item), dim, value_dim);
        for (Index chunk = chunks - 1; chunk >= 0; --chunk) {
          if (chunk + 1 < chunks) own.state.read(kept(chunk), dim, value_dim);
          own.backward(start(chunk), size(chunk));
        }
        own.d_state.write(matrix(d_initial, kWide, item), dim, value_dim);
        if (d_skip) reinterpret_cast<float*>(d_skip)[item] = float(own.d_share);
      }
    }
  });
}

}  // namespace polykernel::POLYKERNEL_ISA
