// Vectors for *.isa.cpp files: the compiler's vector types at this set's width, and the few
// operations that they lack. Everything has internal linkage, so no set leaks code to another.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "core/base.h"
#include "core/isa.h"

#if defined(__AVX512VNNI__)
#define RKNN_AVX512 1
#elif defined(__AVX2__)
#define RKNN_AVX2 1
#elif defined(__aarch64__) && !defined(RKNN_NO_INTRINSICS)
#define RKNN_NEON 1
#endif

#if RKNN_NEON
#include <arm_neon.h>
#elif RKNN_AVX512 || RKNN_AVX2
// GCC 12 warns of the undefined vectors in its own intrinsics (its bug 105593).
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define RKNN_INLINE [[gnu::always_inline]] inline
#define RKNN_INLINE_LAMBDA __attribute__((always_inline))

namespace rknn {
namespace {

constexpr Isa kIsa = Isa::RKNN_ISA;

#if RKNN_AVX512
constexpr int kLanes = 16;
#elif RKNN_AVX2
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kVectorBytes = 4 * kLanes;

template <class T, int kCount>
struct VectorType {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T, int kCount = kVectorBytes / sizeof(T)>
using Vector = typename VectorType<T, kCount>::type;

using F32 = Vector<float>;
using I32 = Vector<int32_t>;
using U32 = Vector<uint32_t>;

// Calls body(i) for each i below kCount, with i a compile-time constant.
template <int kCount, class Body>
RKNN_INLINE void unroll(Body body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) RKNN_INLINE_LAMBDA {
    (body(std::integral_constant<int, kIndex>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

template <class T>
RKNN_INLINE constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
RKNN_INLINE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

// No alignment is assumed anywhere.
template <class V>
RKNN_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class V>
RKNN_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

RKNN_INLINE F32 splat(float value) { return value - F32{}; }
RKNN_INLINE I32 splat(int32_t value) { return value + I32{}; }
RKNN_INLINE F32 to_float(I32 value) { return __builtin_convertvector(value, F32); }

// Lane i of the result is lane kPick(i) of a followed by b.
template <auto kPick, class V>
RKNN_INLINE V shuffle(V a, V b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) RKNN_INLINE_LAMBDA {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, kPick(kLane)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){kPick(kLane)...});
#endif
  }(std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>{});
}

// Lane i of the result is lane i ^ kDistance.
template <int kDistance, class V>
RKNN_INLINE V swap_lanes(V value) {
  return shuffle<[](int lane) { return lane ^ kDistance; }>(value, value);
}

// The even (kOdd = 0) or odd lanes of a followed by b.
template <int kOdd, class V>
RKNN_INLINE V unzip(V a, V b) {
  return shuffle<[](int lane) { return 2 * lane + kOdd; }>(a, b);
}

// Lanes of a and b in turn, from their low (kHigh = 0) or high halves.
template <int kHigh, class V>
RKNN_INLINE V zip(V a, V b) {
  constexpr int kCount = sizeof(V) / sizeof(a[0]);
  return shuffle<[](int lane) { return lane / 2 + lane % 2 * kCount + kHigh * kCount / 2; }>(a, b);
}

template <int kDistance = kLanes / 2, class V, class Combine>
RKNN_INLINE auto reduce(V value, Combine combine) {
  value = combine(value, swap_lanes<kDistance>(value));
  if constexpr (kDistance > 1)
    return reduce<kDistance / 2>(value, combine);
  else
    return value[0] + 0;
}
template <class V>
RKNN_INLINE auto reduce_sum(V value) {
  return reduce(value, [](V a, V b) RKNN_INLINE_LAMBDA { return a + b; });
}
template <class V>
RKNN_INLINE auto reduce_max(V value) {
  return reduce(value, [](V a, V b) RKNN_INLINE_LAMBDA { return max(a, b); });
}

// Magnitudes order as their bits do, and NaN comes last. `count` is a multiple of 32.
inline float largest_magnitude(const float* values, int64_t count) {
  I32 largest[2] = {};
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    unroll<2>([&](auto j) RKNN_INLINE_LAMBDA {
      largest[j] = max(largest[j], load<I32>(values + i + j * kLanes) & 0x7fffffff);
    });
  }
  return __builtin_bit_cast(float, reduce_max(max(largest[0], largest[1])));
}

// a * b + c, fused where the set can: not for results that must match across CPUs.
RKNN_INLINE F32 multiply_add(F32 a, F32 b, F32 c) {
#if RKNN_AVX512 || RKNN_AVX2
  // With the intrinsic, GCC 12 lets a tile's sums wander between registers.
  asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
#elif RKNN_NEON
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Half to even. The value must fit int32.
RKNN_INLINE I32 round_to_int(F32 value) {
#if RKNN_AVX512
  return I32(_mm512_cvtps_epi32(value));
#elif RKNN_AVX2
  return I32(_mm256_cvtps_epi32(value));
#elif RKNN_NEON
  return vcvtnq_s32_f32(value);
#else
  // Adding 2^23 of the same sign pushes the fraction out; larger values have none.
  const F32 magic = F32((U32(value) & 0x80000000) | 0x4b000000);
  return __builtin_convertvector(value * value < 0x1p46f ? value + magic - magic : value, I32);
#endif
}

// kLanes integers of a narrower type, each extended to 32 bits.
template <class T>
RKNN_INLINE I32 load_ints(const T* from) {
  constexpr bool kSigned = std::is_signed_v<T>;
  if constexpr (sizeof(T) == 4) {
    return load<I32>(from);
  } else if constexpr (sizeof(T) == 2) {
#if RKNN_AVX512
    return I32(kSigned ? _mm512_cvtepi16_epi32(load<__m256i>(from))
                       : _mm512_cvtepu16_epi32(load<__m256i>(from)));
#elif RKNN_AVX2
    return I32(kSigned ? _mm256_cvtepi16_epi32(load<__m128i>(from))
                       : _mm256_cvtepu16_epi32(load<__m128i>(from)));
#elif RKNN_NEON
    return kSigned ? I32(vmovl_s16(load<int16x4_t>(from))) : I32(vmovl_u16(load<uint16x4_t>(from)));
#else
    return __builtin_convertvector(
        load<Vector<std::conditional_t<kSigned, int16_t, uint16_t>, kLanes>>(from), I32);
#endif
  } else {
#if RKNN_AVX512
    return I32(kSigned ? _mm512_cvtepi8_epi32(load<__m128i>(from))
                       : _mm512_cvtepu8_epi32(load<__m128i>(from)));
#elif RKNN_AVX2
    const __m128i bytes = _mm_cvtsi64_si128(load<int64_t>(from));
    return I32(kSigned ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#elif RKNN_NEON
    const int8x8_t bytes = int8x8_t(vdup_n_s32(load<int32_t>(from)));
    return kSigned ? I32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))))
                   : I32(vmovl_u16(vget_low_u16(vmovl_u8(uint8x8_t(bytes)))));
#else
    return I32{from[0], from[1], from[2], from[3]};
#endif
  }
}

// Keeps the low bits of each lane.
template <class T>
RKNN_INLINE void store_ints(T* to, I32 value) {
  if constexpr (sizeof(T) == 4) {
    store(to, value);
  } else {
#if RKNN_AVX512
    if constexpr (sizeof(T) == 2)
      store(to, _mm512_cvtepi32_epi16(__m512i(value)));
    else
      store(to, _mm512_cvtepi32_epi8(__m512i(value)));
#elif RKNN_AVX2
    const __m256i low = __m256i(value & (sizeof(T) == 1 ? 0xff : 0xffff));
    const __m128i words =
        _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    if constexpr (sizeof(T) == 2)
      store(to, words);
    else
      store(to, _mm_cvtsi128_si64(_mm_packus_epi16(words, words)));
#elif RKNN_NEON
    const int16x4_t words = vmovn_s32(value);
    if constexpr (sizeof(T) == 2)
      store(to, words);
    else
      store(to, int32x2_t(vmovn_s16(vcombine_s16(words, words)))[0]);
#else
    store(to, __builtin_convertvector(
                  value, Vector<std::conditional_t<sizeof(T) == 1, int8_t, int16_t>, kLanes>));
#endif
  }
}

// kLanes values of any element type, as floats.
template <class T>
RKNN_INLINE F32 load_floats(const T* from) {
  return to_float(load_ints(from));
}
RKNN_INLINE F32 load_floats(const float* from) { return load<F32>(from); }
RKNN_INLINE F32 load_floats(const BFloat16* from) { return F32(U32(load_ints(from)) << 16); }
RKNN_INLINE F32 load_floats(const Half* from) {
#if RKNN_AVX512
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif RKNN_AVX2
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif RKNN_NEON
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  const U32 bits = U32(load_ints(from)), magnitude = bits & 0x7fff;
  const U32 normal =
      (magnitude << 13) + (magnitude >= 0x7c00 ? U32{} + (224u << 23) : U32{} + (112u << 23));
  const U32 subnormal = U32(to_float(I32(magnitude)) * 0x1p-24f);
  return F32((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
#endif
}

// Rounds half to even, and keeps NaN.
RKNN_INLINE void store_floats(float* to, F32 value) { store(to, value); }
RKNN_INLINE void store_floats(BFloat16* to, F32 value) {
  const U32 bits = U32(value);
  const U32 rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_ints(to, I32(value == value ? rounded : U32{} + 0x7fc0));
}
RKNN_INLINE void store_floats(Half* to, F32 value) {
#if RKNN_AVX512
  store(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif RKNN_AVX2
  store(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif RKNN_NEON
  store(to, vcvt_f16_f32(value));
#else
  const U32 magnitude = U32(value) & 0x7fffffff;
  const U32 normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const U32 subnormal = U32(F32(magnitude) + 0.5f) - 0x3f000000;  // 0.5 has fp16's smallest unit
  const U32 finite = magnitude < (113u << 23) ? subnormal : min(normal, U32{} + 0x7c00);
  store_ints(to, I32((value == value ? finite : U32{} + 0x7e00) | (U32(value) >> 16 & 0x8000)));
#endif
}

// For the ragged end of a row: these touch only the first `count` values, and load zeros for the
// rest.
template <class T>
RKNN_INLINE F32 load_floats(const T* from, int64_t count) {
  if (count >= kLanes) [[likely]]
    return load_floats(from);
  T values[kLanes] = {};
  std::memcpy(values, from, count * sizeof(T));
  return load_floats(values);
}
template <class T>
RKNN_INLINE I32 load_ints(const T* from, int64_t count) {
  if (count >= kLanes) [[likely]]
    return load_ints(from);
  T values[kLanes] = {};
  std::memcpy(values, from, count * sizeof(T));
  return load_ints(values);
}
template <class T>
RKNN_INLINE void store_floats(T* to, F32 value, int64_t count) {
  if (count >= kLanes) [[likely]]
    return store_floats(to, value);
  T values[kLanes];
  store_floats(values, value);
  std::memcpy(to, values, count * sizeof(T));
}
template <class T>
RKNN_INLINE void store_ints(T* to, I32 value, int64_t count) {
  if (count >= kLanes) [[likely]]
    return store_ints(to, value);
  T values[kLanes];
  store_ints(values, value);
  std::memcpy(to, values, count * sizeof(T));
}

}  // namespace
}  // namespace rknn
