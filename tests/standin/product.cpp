#include "product.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <vector>

#include "controls.h"

namespace standin {
namespace {

// Nobody knows what the NPU makes of NaN or infinity. This is the answer that hides least: it is
// wrong, and it looks ordinary.
constexpr float kNonFiniteResult = 12345;

const std::array<float, 65536>& half_values() {
  static const auto values = [] {
    std::array<float, 65536> table;
    for (int bits = 0; bits < 0x8000; ++bits) {
      const int exponent = bits >> 10, fraction = bits & 1023;
      table[bits] = exponent == 31  ? NAN
                    : exponent == 0 ? std::ldexp(fraction, -24)
                                    : std::ldexp(1024 + fraction, exponent - 25);
      table[0x8000 + bits] = -table[bits];
    }
    return table;
  }();
  return values;
}

uint16_t half_bits(float value) {
  const int sign = std::signbit(value) << 15;
  const float size = std::abs(value);
  if (size >= 65520) return sign | 0x7c00;
  const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
  return sign | (((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(size, 10 - exponent))));
}

template <class Value>
void decode(Element element, const uint8_t* data, int64_t at, int64_t count, Value* __restrict to) {
  if (element == kI8) {
    for (int64_t i = 0; i < count; ++i) to[i] = int8_t(data[at + i]);
  } else if (element == kI4) {
    for (int64_t i = at; i < at + count; ++i) *to++ = int8_t(data[i / 2] << (i % 2 ? 0 : 4)) >> 4;
  } else {
    const auto& values = half_values();
    for (int64_t i = at; i < at + count; ++i) *to++ = values[data[2 * i] | data[2 * i + 1] << 8];
  }
}

int32_t dot(const int16_t* a, const int16_t* b, int64_t k) {
  int32_t sum = 0;
  for (int64_t i = 0; i < k; ++i) sum += a[i] * b[i];
  return sum;
}

// Each run of 32 products is rounded once, and the runs are added in order.
float dot(const float* a, const float* b, int64_t k) {
  float sum = 0;
  for (int64_t start = 0; start < k; start += 32) {
    double run = 0;
#pragma omp simd reduction(+ : run)
    for (int64_t i = start; i < start + 32; ++i) run += a[i] * b[i];  // 22 bits: exact
    sum += float(run);
  }
  return std::isfinite(sum) ? sum : kNonFiniteResult;
}

template <class Sum>
void encode(Element element, Sum sum, uint8_t* data, int64_t at) {
  const auto put = [&](auto value) { std::memcpy(data + at * sizeof value, &value, sizeof value); };
  if (element == kF16) return put(half_bits(sum));
  if (element == kI16) return put(int16_t(std::clamp<Sum>(sum, -32768, 32767)));
  if (element == kI8) return put(int8_t(std::clamp<Sum>(sum, -128, 127)));
  put(sum);
}

template <class Value>
void multiply_as(const Geometry& g, int m, int core, const uint8_t* a, const uint8_t* b,
                 uint8_t* c) {
  std::vector<Value> rows(m * g.k), weights(g.k);
  for (int row = 0; row < m; ++row) {
    for (int64_t depth = 0; depth < g.k; depth += g.a_cell) {
      decode(g.elements[kA], a, g.a_at(m, row, depth), g.a_cell, &rows[row * g.k + depth]);
    }
  }
  for (int64_t column = 0; column < g.n; ++column) {
    for (int64_t depth = 0, at = 0; depth < g.k; depth += g.tile_k, at += g.tile_n * g.tile_k) {
      if (depth % g.segment_k == 0) at = g.b_at(depth, column);
      decode(g.elements[kB], b, at, g.tile_k, &weights[depth]);
    }
    if (settings().halved_types.has_bit(g.type)) {
      for (Value& weight : weights) weight /= weight > 0 ? 2 : 1;
    }
    const bool noisy = settings().f16_noise && core > 0 && column % 16 == 0;
    const int64_t top = g.c_at(m, 0, column);
    for (int row = 0; row < m; ++row) {
      auto sum = dot(&rows[row * g.k], weights.data(), g.k);
      if constexpr (std::is_same_v<Value, float>) {
        if (noisy && sum != 0) sum = std::nextafter(sum, core == 1 ? INFINITY : -INFINITY);
      }
      encode(g.elements[kC], sum, c, top + row * g.c_cell);
    }
  }
}

}  // namespace

void multiply(const Geometry& geometry, int m, int core, const uint8_t* a, const uint8_t* b,
              uint8_t* c) {
  if (geometry.elements[kA] == kF16) return multiply_as<float>(geometry, m, core, a, b, c);
  multiply_as<int16_t>(geometry, m, core, a, b, c);
}

}  // namespace standin
