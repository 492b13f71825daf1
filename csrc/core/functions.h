// Transcendental functions on vectors, for *.isa.cpp files. They use no fused operation, so their
// bits are the same on every CPU.
#pragma once

#include "core/gemm.h"
#include "core/simd.h"

namespace rknn {
namespace {

template <class... Rest>
RKNN_INLINE F32 polynomial(F32 x, float constant, Rest... higher) {
  if constexpr (sizeof...(higher) == 0)
    return splat(constant);
  else
    return constant + x * polynomial(x, higher...);
}

// Within 3 ULP. It is 0 below -87, stops growing at 88, and keeps NaN.
RKNN_INLINE F32 exp(F32 x) {
  constexpr float kLowest = -87.0f, kRounder = 0x1.8p23f;
  const F32 bounded = min(max(x, splat(kLowest)), splat(88.0f));
  const F32 shifted = bounded * 1.44269504f + kRounder;  // its low bits are round(x / ln 2)
  const F32 power = shifted - kRounder;
  const F32 rest = bounded - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2 in two parts
  const F32 series = polynomial(rest, 1.0f, 1.0f, 0.5f, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720);
  return x < kLowest ? F32{} : series * F32((U32(shifted) + 127) << 23);
}

// The normal distribution's, from Abramowitz and Stegun 7.1.26: within 1e-7.
RKNN_INLINE F32 normal_cdf(F32 x) {
  const F32 z = max(x, -x) * 0.70710678f;
  const F32 t = 1.0f / (1.0f + 0.3275911f * z);
  const F32 tail =
      0.5f * t * exp(-z * z) *
      polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  return x < 0.0f ? tail : 1.0f - tail;
}

RKNN_INLINE F32 activate(Activation activation, F32 x) {
  switch (activation) {
    case Activation::kSilu:
      return x / (1.0f + exp(-x));
    case Activation::kGelu:
      return x * normal_cdf(x);
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2 u)
      return x / (1.0f + exp(-1.59576912f * x * (1.0f + 0.044715f * x * x)));
    default:
      return x;
  }
}

}  // namespace
}  // namespace rknn
