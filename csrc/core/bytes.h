// Loops over runs of bytes of any length, for *.isa.cpp files.
#pragma once

#include "core/simd.h"

namespace rknn {
namespace {

using Bytes = Vector<uint8_t>;
using BytePairs = Vector<uint16_t>;
using HalfBytes = Vector<uint8_t, kVectorBytes / 2>;

// Calls body(offset, length) on pieces of one vector, then on the rest.
template <class Body>
RKNN_INLINE void for_each_vector(int64_t bytes, Body body) {
  int64_t offset = 0;
  for (; offset + kVectorBytes <= bytes; offset += kVectorBytes) body(offset, kVectorBytes);
  if (offset < bytes) body(offset, bytes - offset);
}

template <class V>
RKNN_INLINE V load_part(const void* from, int64_t bytes) {
  V value{};
  std::memcpy(&value, from, bytes);
  return value;
}

// Two values to a byte, the even one low.
RKNN_INLINE HalfBytes nibbles_of(Bytes values) {
  const auto pairs = BytePairs(values);
  return __builtin_convertvector((pairs & 0x0f) | (pairs >> 4 & 0xf0), HalfBytes);
}

// GCC 12 would widen a lane at a time on Arm, and half a vector at a time on x86.
RKNN_INLINE BytePairs widened(HalfBytes bytes) {
#if RKNN_AVX512
  return BytePairs(_mm512_cvtepu8_epi16(__m256i(bytes)));
#elif RKNN_AVX2
  return BytePairs(_mm256_cvtepu8_epi16(__m128i(bytes)));
#elif RKNN_NEON
  return vmovl_u8(bytes);
#else
  return __builtin_convertvector(bytes, BytePairs);
#endif
}

inline void pack_nibbles(const uint8_t* from, uint8_t* to, int64_t count) {
  for_each_vector(count, [&](int64_t offset, int64_t length) RKNN_INLINE_LAMBDA {
    const HalfBytes packed = nibbles_of(load_part<Bytes>(from + offset, length));
    std::memcpy(to + offset / 2, &packed, (length + 1) / 2);
  });
}

inline void unpack_nibbles(const uint8_t* from, uint8_t* to, int64_t count, bool is_signed) {
  const uint8_t sign = is_signed ? 8 : 0;
  for_each_vector(count, [&](int64_t offset, int64_t length) RKNN_INLINE_LAMBDA {
    const BytePairs pairs = widened(load_part<HalfBytes>(from + offset / 2, (length + 1) / 2));
    const Bytes values = (Bytes((pairs | pairs << 4) & 0x0f0f) ^ sign) - sign;
    std::memcpy(to + offset, &values, length);
  });
}

}  // namespace
}  // namespace rknn
