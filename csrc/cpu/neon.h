// NEON, with and without SDOT. The shapes come from llvm-mca's models of the Neoverse N1 and the
// Cortex-A55, and from no board.
#pragma once

#include "cpu/math.h"

namespace rknn::cpu {
namespace {

struct ByteMath : MathOf<int8_t, U32> {
  RKNN_INLINE static U32 read(const int8_t* from, int64_t) { return load_weights<U32>(from); }
};

#if defined(__ARM_FEATURE_DOTPROD)

struct SdotMath : ByteMath {
  RKNN_INLINE static U32 dot(U32 sum, U32 weights, U32 input) {
    return U32(vdotq_s32(I32(sum), int8x16_t(weights), int8x16_t(input)));
  }
  template <int kWord>
  RKNN_INLINE static U32 dot_word(U32 sum, U32 weights, const int8_t* row) {
    return U32(
        vdotq_laneq_s32(I32(sum), int8x16_t(weights), vld1q_s8(row + kWord / 4 * 16), kWord % 4));
  }
};

// One shift or one mask gives 16 times a nibble. The sums hold that for a K of up to 8192, which
// is more than the driver gives to one call.
struct SdotStepped : SteppedSource<SdotMath> {
  using Steps = const int8_t*;

  RKNN_INLINE static Steps read_steps(const int8_t* from) { return from; }
  RKNN_INLINE static U32 open(U32, const int32_t*) { return U32{}; }
  template <int kWord>
  RKNN_INLINE static U32 word(const uint8_t* weights, Steps) {
    const uint8x16_t line = uint8x16_t(line_of<kWord>(weights));
    return U32(kWord % 2 ? line & 0xf0 : line << 4);
  }
  RKNN_INLINE static U32 close(U32 sum, U32 partial, Steps steps) {
    return sum + partial * U32(load_ints(steps));
  }
  RKNN_INLINE static U32 finish(U32 sum) { return U32(I32(sum) >> 4); }
};

using PanelMath = SdotMath;
using DirectMath = SdotMath;
using IntegerStepped = SdotStepped;
constexpr Shape kIntegerPanel{5, 20}, kIntegerDirect{4, 16, 8}, kIntegerStepped{4, 8, 8};

#else

// Two products of -128 * -128 overflow int16, so each is widened before the next is added.
struct LongMath : ByteMath {
  RKNN_INLINE static U32 dot(U32 sum, U32 weights, U32 input) {
    const int8x16_t w = int8x16_t(weights), a = int8x16_t(input);
    const I32 low = vpadalq_s16(I32(sum), vmull_s8(vget_low_s8(w), vget_low_s8(a)));
    return U32(vpadalq_s16(low, vmull_high_s8(w, a)));
  }
};

// A panel's vector holds four channels at one depth, then at the next, for SMLAL by lane.
struct LaneMath : WideMath {
  RKNN_INLINE static U32 arrange(U32 words) {
    const int16x8_t pairs = int16x8_t(words);
    return U32(shuffle<[](int lane) { return lane % 4 * 2 + lane / 4; }>(pairs, pairs));
  }
  template <int kWord>
  RKNN_INLINE static U32 dot_word(U32 sum, U32 weights, const int16_t* row) {
    const int16x8_t w = int16x8_t(weights), a = vld1q_s16(row + kWord / 4 * 8);
    const I32 first = vmlal_laneq_s16(I32(sum), vget_low_s16(w), a, kWord % 4 * 2);
    return U32(vmlal_high_laneq_s16(first, w, a, kWord % 4 * 2 + 1));
  }
};

// A group's products add up in int16, eight to an instruction: twice the rate of a panel.
struct LongStepped : SteppedSource<ByteMath> {
  using Steps = const int8_t*;
  struct Partial {
    int16x8_t low, high;
  };

  RKNN_INLINE static Steps read_steps(const int8_t* from) { return from; }
  RKNN_INLINE static Partial open(U32, const int32_t*) { return {vdupq_n_s16(0), vdupq_n_s16(0)}; }
  template <int kWord>
  RKNN_INLINE static U32 word(const uint8_t* weights, Steps) {
    const uint8x16_t line = uint8x16_t(line_of<kWord>(weights));
    return U32(int8x16_t(kWord % 2 ? line : line << 4) >> 4);
  }
  template <int kWord>
  RKNN_INLINE static Partial dot_word(Partial partial, U32 weights, const int8_t* row) {
    const int8x16_t w = int8x16_t(weights), a = int8x16_t(broadcast_word<kWord>(row));
    return {vmlal_s8(partial.low, vget_low_s8(w), vget_low_s8(a)),
            vmlal_high_s8(partial.high, w, a)};
  }
  RKNN_INLINE static U32 close(U32 sum, Partial partial, Steps steps) {
    return sum + U32(vpaddlq_s16(vpaddq_s16(partial.low, partial.high))) * U32(load_ints(steps));
  }
};

using PanelMath = LaneMath;
using DirectMath = LongMath;
using IntegerStepped = LongStepped;
constexpr Shape kIntegerPanel{5, 20}, kIntegerDirect{4, 16, 16}, kIntegerStepped{4, 4};

#endif

constexpr Shape kFloatPanel{5, 20}, kFloatDirect{4, 16, 8};
constexpr int64_t kPanelBytes = 16 << 10, kStreamBytes = 16 << 10;

}  // namespace
}  // namespace rknn::cpu
