// The Hadamard transform, for *.isa.cpp files. Butterflies go from distance 1 upwards whatever the
// vector width, so the result has the same bits on every CPU.
#pragma once

#include "core/simd.h"

namespace rknn {
namespace {

constexpr int kMaxRadix = kLanes == 4 ? 16 : 8;  // vectors that one pass keeps in registers

template <int kDistance = 1>
RKNN_INLINE F32 butterflies_within(F32 value) {
  if constexpr (kDistance == kLanes) {
    return value;
  } else {
    const F32 signs =
        shuffle<[](int lane) { return lane & kDistance ? kLanes : 0; }>(splat(1.0f), splat(-1.0f));
    // The product is exact, so fusing it changes nothing.
    return butterflies_within<2 * kDistance>(
        multiply_add(value, signs, swap_lanes<kDistance>(value)));
  }
}

// Transforms each set of kRadix vectors that lie `stride` apart. read(i) gives the vector at i.
template <int kRadix, class Read>
RKNN_INLINE void butterflies_across(float* values, int64_t count, int64_t stride, Read read) {
  for (int64_t block = 0; block < count; block += kRadix * stride) {
    for (int64_t start = block; start < block + stride; start += kLanes) {
      F32 v[kRadix];
      unroll<kRadix>([&](auto i) RKNN_INLINE_LAMBDA { v[i] = read(start + i * stride); });
      unroll<__builtin_ctz(kRadix)>([&](auto level) RKNN_INLINE_LAMBDA {
        unroll<kRadix>([&](auto i) RKNN_INLINE_LAMBDA {
          constexpr int kPartner = i ^ (1 << level);
          if constexpr (i < kPartner) {
            const F32 sum = v[i] + v[kPartner];
            v[kPartner] = v[i] - v[kPartner];
            v[i] = sum;
          }
        });
      });
      unroll<kRadix>([&](auto i) RKNN_INLINE_LAMBDA { store(values + start + i * stride, v[i]); });
    }
  }
}

// One pass, of the largest radix that `block` still needs.
template <int kRadix = kMaxRadix, class Read>
RKNN_INLINE void hadamard_pass(float* values, int64_t count, int32_t block, int64_t stride,
                               Read read) {
  if constexpr (kRadix > 2) {
    if (kRadix * stride > block)
      return hadamard_pass<kRadix / 2>(values, count, block, stride, read);
  }
  butterflies_across<kRadix>(values, count, stride, read);
}

// Writes the transform of what read(i) gives, which may come from `values` itself.
template <class Read>
void hadamard(float* values, int64_t count, int32_t block, Read read) {
  hadamard_pass(values, count, block, kLanes,
                [&](int64_t i) RKNN_INLINE_LAMBDA { return butterflies_within(read(i)); });
  for (int64_t stride = kLanes * kMaxRadix; stride < block; stride *= kMaxRadix) {
    hadamard_pass(values, count, block, stride,
                  [&](int64_t i) RKNN_INLINE_LAMBDA { return load<F32>(values + i); });
  }
}

}  // namespace
}  // namespace rknn
