// The activation functions. Each has value(x), and backward(x, grad), which is grad times the derivative.
// A kernel that calls both computes their common part once, since both are inlined.
#pragma once

#include "ops/activation/kernels.h"
#include "runtime/cpu/simd/formats.h"
#include "runtime/cpu/simd/math.h"

namespace polykernel::POLYKERNEL_ISA {

// x * sigmoid(z), where Argument gives -z and the derivative of z.
template <class Argument>
struct SigmoidWeighted {
  POLYKERNEL_INLINE Vec value(Vec x) const { return x / (1.0f + exp(Argument::negated(x))); }

  POLYKERNEL_INLINE Vec backward(Vec x, Vec grad) const {
    const Vec odds = exp(Argument::negated(x));
    const Vec sigmoid = 1.0f / (1.0f + odds);
    // 1 - sigmoid, which as a difference cancels where the sigmoid is near one.
    const Vec complement = if_at_most(odds, 1.0f, odds * sigmoid, 1.0f - sigmoid);
    return grad * fma(x * complement, Argument::slope(x) * sigmoid, sigmoid);
  }
};

struct SiluArgument {
  static POLYKERNEL_INLINE Vec negated(Vec x) { return -x; }
  static POLYKERNEL_INLINE Vec slope(Vec) { return 1.0f; }
};

struct QuickArgument {
  static POLYKERNEL_INLINE Vec negated(Vec x) { return x * -1.702f; }
  static POLYKERNEL_INLINE Vec slope(Vec) { return 1.702f; }
};

// (1 + tanh y) / 2 = sigmoid(2 y), with y = sqrt(2 / pi) (x + 0.044715 x^3).
struct TanhArgument {
  static constexpr double kLinear = 1.5957691216057308, kCubic = kLinear * 0.044715;
  static POLYKERNEL_INLINE Vec negated(Vec x) { return x * fma(x * x, float(-kCubic), float(-kLinear)); }
  static POLYKERNEL_INLINE Vec slope(Vec x) { return fma(x * x, float(3 * kCubic), float(kLinear)); }
};

template <bool Coarse>
struct Gelu {
  POLYKERNEL_INLINE Vec value(Vec x) const { return x * standard_normal<Coarse>(x).cumulative; }

  POLYKERNEL_INLINE Vec backward(Vec x, Vec grad) const {
    constexpr float kBellToDensity = 0.3989422804f;  // 1 / sqrt(2 pi)
    const Normal normal = standard_normal<Coarse>(x);
    return grad * fma(x * kBellToDensity, normal.bell, normal.cumulative);
  }
};

struct FatRelu {
  float threshold;
  POLYKERNEL_INLINE Vec value(Vec x) const { return if_at_most(x, threshold, 0.0f, x); }
  POLYKERNEL_INLINE Vec backward(Vec x, Vec grad) const { return if_at_most(x, threshold, 0.0f, grad); }
};

struct ReluSquared {
  POLYKERNEL_INLINE Vec value(Vec x) const { return if_at_most(x, 0.0f, 0.0f, x * x); }
  POLYKERNEL_INLINE Vec backward(Vec x, Vec grad) const { return if_at_most(x, 0.0f, 0.0f, grad * (x + x)); }
};

struct Identity {
  POLYKERNEL_INLINE Vec value(Vec x) const { return x; }
  POLYKERNEL_INLINE Vec backward(Vec, Vec grad) const { return grad; }
};

template <class Format, class Body>
void with_function(Activation function, double threshold, const Body& body) {
  switch (function) {
    case Activation::silu: return body(SigmoidWeighted<SiluArgument>{});
    case Activation::gelu: return body(Gelu<std::is_same_v<Format, BFloat16>>{});
    case Activation::gelu_tanh: return body(SigmoidWeighted<TanhArgument>{});
    case Activation::gelu_quick: return body(SigmoidWeighted<QuickArgument>{});
    case Activation::fatrelu: return body(FatRelu{float(threshold)});
    case Activation::relu_squared: return body(ReluSquared{});
    case Activation::identity: return body(Identity{});
  }
}

}  // namespace polykernel::POLYKERNEL_ISA
