// gemmlowp's requantization on vectors, bit for bit, for *.isa.cpp files.
#pragma once

#include "core/simd.h"

namespace rknn {
namespace {

// round(a * b / 2^31), ties upwards, saturated.
RKNN_INLINE I32 doubling_high_multiply(I32 a, I32 b) {
#if RKNN_NEON
  return vqrdmulhq_s32(a, b);
#else
  using I64 = Vector<int64_t>;
  using U64 = Vector<uint64_t>;
  const auto of_even_lanes = [](U64 x, U64 y) RKNN_INLINE_LAMBDA {
#if RKNN_AVX512
    return U64(_mm512_mul_epi32(__m512i(x), __m512i(y))) + (1 << 30);
#elif RKNN_AVX2
    return U64(_mm256_mul_epi32(__m256i(x), __m256i(y))) + (1 << 30);
#else
    return U64((I64(x << 32) >> 32) * (I64(y << 32) >> 32)) + (1 << 30);
#endif
  };
  const I64 even = I64(of_even_lanes(U64(a), U64(b)) >> 31 & 0xffffffff);
  const I64 odd = I64(of_even_lanes(U64(a) >> 32, U64(b) >> 32) >> 31 << 32);
  const I32 high = I32(even | odd);
  return high == INT32_MIN ? splat(INT32_MAX) : high;  // only INT32_MIN squared gets there
#endif
}

// value * multiplier * 2^(shift - 31), for a shift from -31 to 31.
RKNN_INLINE I32 requantize(I32 value, I32 multiplier, I32 shift) {
  const I32 left = max(shift, I32{}), right = left - shift;
  const I32 shifted = I32(U32(value) << U32(left));
  const I32 saturated = shifted >> left == value ? shifted : (value >> 31) ^ INT32_MAX;
  const I32 product = doubling_high_multiply(saturated, multiplier);
  // Ties go away from zero. A comparison gives -1 where it holds.
  const I32 mask = I32(((U32{} + 1) << U32(right)) - 1);
  return (product >> right) - ((product & mask) > (mask >> 1) - (product >> 31));
}

}  // namespace
}  // namespace rknn
