#include "probe/probe.h"

#include "core/simd.h"

namespace rknn {
namespace {

// One stream does not keep a core's memory pipeline full.
int32_t read(const char* from, int64_t bytes) {
  constexpr int kStreams = 4, kLineBytes = 64, kPrefetchBytes = 1024;
  const int64_t length = bytes / kStreams;
  U32 sum = {};
  for (int64_t offset = 0; offset < length; offset += kLineBytes) {
    unroll<kStreams>([&](auto stream) RKNN_INLINE_LAMBDA {
      const char* line = from + stream * length + offset;
      __builtin_prefetch(line + kPrefetchBytes);
      sum ^= load<U32>(line);
    });
  }
  return reduce_sum(sum);
}

// The shortest sequence that adds a vector of byte products to 32-bit sums.
RKNN_INLINE U32 add_byte_products(U32 sum, U32 a, U32 b) {
#if RKNN_AVX512
  return U32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#elif RKNN_AVX2
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(a), __m256i(b));
  return sum + U32(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#elif RKNN_NEON && defined(__ARM_FEATURE_DOTPROD)
  return U32(vdotq_s32(I32(sum), int8x16_t(a), int8x16_t(b)));
#elif RKNN_NEON
  const int16x8_t low = vmull_s8(vget_low_s8(int8x16_t(a)), vget_low_s8(int8x16_t(b)));
  return U32(vpadalq_s16(I32(sum), vmlal_high_s8(low, int8x16_t(a), int8x16_t(b))));
#else
  using U16 = Vector<uint16_t>;
  return sum + U32((U16(a) & 0xff) * U16(b) + (U16(a) >> 8) * U16(b));
#endif
}

// Enough independent chains to hide every latency, and few enough for 16 registers.
template <class V, class Step>
RKNN_INLINE int32_t repeat(int64_t steps, Step step) {
  constexpr int kChains = 12;
  V chains[kChains], total = {};
  unroll<kChains>([&](auto i) RKNN_INLINE_LAMBDA { chains[i] = V(splat(float(steps + i))); });
  for (; steps > 0; steps -= kChains)
    unroll<kChains>([&](auto i) RKNN_INLINE_LAMBDA { chains[i] = step(chains[i]); });
  unroll<kChains>([&](auto i) RKNN_INLINE_LAMBDA { total += chains[i]; });
  return reduce_sum(U32(total));
}

int32_t multiply_ints(int64_t count) {
  const U32 factor = U32(splat(int32_t(count | 1)));
  return repeat<U32>(count / kVectorBytes, [&](U32 sum) RKNN_INLINE_LAMBDA {
    return add_byte_products(sum, sum, factor);
  });
}

int32_t multiply_floats(int64_t count) {
  return repeat<F32>(count / kLanes, [](F32 sum) RKNN_INLINE_LAMBDA {
    return multiply_add(sum, splat(0.75f), splat(1.0f));
  });
}

}  // namespace

template <Isa>
const Probes& Probes::of() {
  static constexpr Probes kProbes{rknn::read, rknn::multiply_ints, rknn::multiply_floats};
  return kProbes;
}
template const Probes& Probes::of<kIsa>();

}  // namespace rknn
