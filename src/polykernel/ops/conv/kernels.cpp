// A thread walks through all tokens for a band of channels, so no sum crosses threads.
#include "ops/conv/kernels.h"

#include "runtime/cpu/documents.h"
#include "runtime/cpu/simd/array.h"
#include "runtime/cpu/simd/math.h"
#include "runtime/cpu/threads.h"

namespace polykernel::POLYKERNEL_ISA {
namespace {

constexpr Index kBand = 512, kVectors = kBand / kLanes, kMostTaps = 8;

struct Band {
  Matrix<AnyFormat> x;
  Index first, last, taps;
  Vec filters[kMostTaps + 1][kVectors];  // By how many tokens they look back, and then the bias.

  Band(Matrix<AnyFormat> rows, Array<AnyFormat> weight, Array<AnyFormat> bias, Index begin, Index end, Index count)
      : x(rows), first(begin), last(end), taps(count), filters{} {
    for (Index channel = first; channel < last; ++channel) {
      for (Index back = 0; back <= taps; ++back) {
        const Chunk one{back < taps ? channel * taps + taps - 1 - back : channel, 1};
        const float value = back < taps ? weight.load(one).a[0] : bias ? bias.load(one).a[0] : 0.0f;
        __builtin_memcpy(reinterpret_cast<char*>(filters[back]) + 4 * (channel - first), &value, 4);
      }
    }
  }

  // `seen` counts the taps that fall within the document.
  POLYKERNEL_INLINE Vec sum(Index token, Index seen, Chunk chunk, Index vector) const {
    Vec total = filters[taps][vector];
    for (Index back = 0; back < seen; ++back) {
      total = fma(x[token - back].load(chunk), filters[back][vector], total);
    }
    return total;
  }

  void forward(Document document, Matrix<AnyFormat> result, bool silu) const {
    for (Index token = document.begin; token < document.end; ++token) {
      const Index seen = smaller(taps, token - document.begin + 1);
      for_each_chunk(first, last, [&](Chunk chunk) {
        const Vec total = x[0].round(sum(token, seen, chunk, (chunk.start - first) / kLanes));
        result[token].store(chunk, silu ? total / (1.0f + exp(-total)) : total);
      });
    }
  }

  // From the end, so that the gradients of the sums after a token are at hand.
  void backward(Document document, Index chunk_size, Matrix<AnyFormat> grad, Matrix<AnyFormat> d_x,
                Matrix<Float32> parts, bool silu) const {
    Vec d_sums[kMostTaps][kVectors], totals[kMostTaps + 1][kVectors] = {};
    for (Index token = document.end - 1; token >= document.begin; --token) {
      const Index age = token - document.begin, seen = smaller(taps, age + 1);
      const Index seeing = smaller(taps, document.end - token);
      const Index part = (document.slot + age / chunk_size) * (taps + 1);
      for_each_chunk(first, last, [&](Chunk chunk) {
        const Index vector = (chunk.start - first) / kLanes;
        Vec d_sum = grad[token].load(chunk), own = 0.0f;
        if (silu) {
          const Vec total = x[0].round(sum(token, seen, chunk, vector));
          const Vec odds = exp(-total), sigmoid = 1.0f / (1.0f + odds);
          // 1 - sigmoid, which as a difference cancels where the sigmoid is near one.
          const Vec complement = if_at_most(odds, 1.0f, odds * sigmoid, 1.0f - sigmoid);
          d_sum = d_sum * fma(total * complement, sigmoid, sigmoid);
        }
        d_sums[token % kMostTaps][vector] = d_sum;
        for (Index ahead = 0; ahead < seeing; ++ahead) {
          own = fma(d_sums[(token + ahead) % kMostTaps][vector], filters[ahead][vector], own);
        }
        d_x[token].store(chunk, own);
        for (Index back = 0; back < seen; ++back) {
          totals[back][vector] = fma(x[token - back].load(chunk), d_sum, totals[back][vector]);
        }
        totals[taps][vector] = totals[taps][vector] + d_sum;
        for (Index back = 0; age % chunk_size == 0 && back <= taps; ++back) {
          parts[part + (back < taps ? taps - 1 - back : taps)].store(chunk, totals[back][vector]);
          totals[back][vector] = 0.0f;
        }
      });
    }
  }
};

}  // namespace

void causal_conv1d(Address x, Address weight, Address bias, Address grad, Address result, Address parts,
                   Address cu_seqlens, Index count, Index length, Index slots, Index chunk_size, Index width,
                   Index taps, Index x_stride, Dtype dtype, Dtype weight_dtype, Dtype bias_dtype,
                   Dtype grad_dtype, bool has_64_bits, bool silu) {
  const Documents documents{cu_seqlens, has_64_bits, length, chunk_size};
  const Matrix<AnyFormat> results(result, dtype, width);
  const Matrix<Float32> sums(parts, Dtype::float32, width);
  const Index tokens = cu_seqlens ? length : count * length;
  parallel_for(divide_up(width, kBand), kBand * tokens, [=](Index begin, Index end) {
    for (Index first = begin * kBand; first < end * kBand; first += kBand) {
      const Index last = smaller(first + kBand, width);
      const Band band({x, dtype, x_stride}, {weight, weight_dtype}, {bias, bias_dtype}, first, last, taps);
      for (Index row = 0; grad && row < slots * (taps + 1); ++row) {  // A slot may be empty.
        for_each_chunk(first, last, [&](Chunk chunk) { sums[row].store(chunk, 0.0f); });
      }
      for (Index number = 0; number < count; ++number) {
        if (grad) {
          band.backward(documents[number], chunk_size, {grad, grad_dtype, width}, results, sums, silu);
        } else {
          band.forward(documents[number], results, silu);
        }
      }
    }
  });
}

}  // namespace polykernel::POLYKERNEL_ISA
