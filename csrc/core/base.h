// The vocabulary of every layer: element types, rounding of sizes, and argument checks.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>

namespace rknn {

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16, kInt8, kUInt8, kInt16, kInt32 };

// The bits of the two narrow floats; core/simd.h converts them.
enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};

constexpr bool is_float(DType dtype) { return dtype <= DType::kBFloat16; }

constexpr int64_t size_of(DType dtype) {
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  return dtype == DType::kInt8 || dtype == DType::kUInt8 ? 1 : 2;
}

// Calls `body` with a value of the C++ type of `dtype`, which must be a float type.
template <class Body>
[[gnu::always_inline]] inline void with_float_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kFloat16) return body(Half{});
  body(BFloat16{});
}

constexpr int64_t ceil_div(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

template <class... Parts>
[[noreturn, gnu::cold]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

}  // namespace rknn

// A macro, so that the parts of the message cost nothing until the check fails.
#define RKNN_CHECK(condition, ...)               \
  do {                                           \
    if (!(condition)) ::rknn::fail(__VA_ARGS__); \
  } while (false)
