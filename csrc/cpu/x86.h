// AVX2 and AVX-512 VNNI. The shapes were measured on a Zen 4 and a Zen 5.
#pragma once

#include "cpu/math.h"

namespace rknn::cpu {
namespace {

#if RKNN_AVX512

// VPDPBUSD takes one operand unsigned, so weights gain 128.
struct VnniMath : MathOf<int8_t, U32> {
  static constexpr int kWeightOffset = 128;

  RKNN_INLINE static U32 read(const int8_t* from, int64_t next) {
    if (__builtin_constant_p(next) && next == kGroupK) return load<U32>(from);
    const __m512i first = _mm512_castsi256_si512(load<__m256i>(from));
    return U32(_mm512_inserti64x4(first, load<__m256i>(from + next), 1));
  }
  RKNN_INLINE static U32 read_input(const int8_t* from) {
    return U32(_mm512_broadcast_i64x4(load<__m256i>(from)));
  }
  RKNN_INLINE static U32 arrange(U32 words) { return words ^ 0x80808080; }
  RKNN_INLINE static U32 dot(U32 sum, U32 weights, U32 input) {
    // With the intrinsic, GCC 12 copies each sum before and after.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(input));
    return sum;
  }
  template <int kWord>
  RKNN_INLINE static U32 dot_word(U32 sum, U32 weights, const int8_t* row) {
    return dot(sum, weights, broadcast_word<kWord>(row));
  }
};

// Expanding in registers costs one multiply for all the rows, and needs no second set of sums.
struct VnniStepped : SteppedSource<VnniMath> {
  using Steps = Expander;

  RKNN_INLINE static Expander read_steps(const int8_t* from) { return Expander(from); }
  template <int kWord>
  RKNN_INLINE static U32 word(const uint8_t* weights, const Expander& steps) {
    return steps.expand<kWord % 2>(line_of<kWord>(weights));
  }
};

using PanelMath = VnniMath;
using DirectMath = VnniMath;
using IntegerStepped = VnniStepped;
constexpr Shape kIntegerPanel{12, 24}, kIntegerDirect{8, 16, 32}, kIntegerStepped{10, 20, 32};
constexpr Shape kFloatPanel{12, 24}, kFloatDirect{6, 24, 32};
constexpr int64_t kPanelBytes = 32 << 10, kStreamBytes = 64 << 10;

#else

// Nibbles plus 8 are the unsigned operand of VPMADDUBSW, and a group's eight results add up in
// int16: at most 16 * 15 * 127. That is twice the rate of WideMath, so no panel ever pays.
struct Avx2Stepped : SteppedSource<MathOf<int8_t, U32>> {
  using Steps = const int8_t*;
  using Partial = Vector<uint16_t>;
  static constexpr bool kOffsetsGroups = true;

  // Takes the 8 back: one int16 for each half of a lane, so at most 16 * 8 * 127.
  RKNN_INLINE static int32_t group_offset(const int8_t* group) {
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(8), load<__m256i>(group));
    const auto add = [](I32 a, I32 b) RKNN_INLINE_LAMBDA { return I32(Partial(a) + Partial(b)); };
    return reduce(I32(-Partial(pairs)), add);
  }
  RKNN_INLINE static Steps read_steps(const int8_t* from) { return from; }
  RKNN_INLINE static Partial open(U32, const int32_t* offset) { return Partial(splat(*offset)); }
  template <int kWord>
  RKNN_INLINE static U32 word(const uint8_t* weights, Steps) {
    return (line_of<kWord>(weights) ^ 0x88888888) >> kWord % 2 * 4 & 0x0f0f0f0f;
  }
  template <int kWord>
  RKNN_INLINE static Partial dot_word(Partial partial, U32 weights, const int8_t* row) {
    partial += Partial(_mm256_maddubs_epi16(__m256i(weights), __m256i(broadcast_word<kWord>(row))));
    asm("" : "+x"(partial));  // or GCC regroups the additions, and spills
    return partial;
  }
  RKNN_INLINE static U32 close(U32 sum, Partial partial, Steps steps) {
    const auto step = Partial(load_ints(steps));
    const Partial both = shuffle<[](int lane) { return lane & ~1; }>(step, step);
    return sum + U32(_mm256_madd_epi16(__m256i(partial), __m256i(both)));
  }
};

using PanelMath = WideMath;
using DirectMath = WideMath;
using IntegerStepped = Avx2Stepped;
constexpr Shape kIntegerPanel{6, 12}, kIntegerDirect{4, 8, 24}, kIntegerStepped{8, 8};
constexpr Shape kFloatPanel{6, 12}, kFloatDirect{4, 12, 24};
constexpr int64_t kPanelBytes = 16 << 10, kStreamBytes = 32 << 10;

#endif

}  // namespace
}  // namespace rknn::cpu
