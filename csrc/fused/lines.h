// Vector loads and stores on a Line of any element type and stride, for *.isa.cpp files.
#pragma once

#include "core/simd.h"
#include "fused/operand.h"

namespace rknn::fused {
namespace {

inline float read_one(Line line, int64_t index) {
  switch (line.element) {
    case Element::kFloat32:
      return line.at<float>(index);
    case Element::kFloat16: {
      const Half values[kLanes] = {line.at<Half>(index)};
      return load_floats(values)[0];
    }
    case Element::kBFloat16:
      return __builtin_bit_cast(float, uint32_t(line.at<BFloat16>(index)) << 16);
    case Element::kInt64:
      return line.at<int64_t>(index);
    case Element::kFloat64:
      return line.at<double>(index);
    default:
      return line.at<int8_t>(index);
  }
}

[[gnu::noinline]] inline F32 gather(Line line, int64_t index, int64_t count) {
  F32 values{};
  for (int lane = 0; lane < min<int64_t>(count, kLanes); ++lane)
    values[lane] = read_one(line, index + lane);
  return values;
}

[[gnu::noinline]] inline void scatter(Line line, int64_t index, int64_t count, F32 values) {
  with_float_type(DType(line.element), [&]<class T>(T) {
    T narrow[kLanes];
    store_floats(narrow, values);
    for (int lane = 0; lane < min<int64_t>(count, kLanes); ++lane)
      line.at<T>(index + lane) = narrow[lane];
  });
}

// The values from `index` on, of a line that is `width` long. Lanes past its end are zero.
RKNN_INLINE F32 read(Line line, int64_t index, int64_t width) {
  if (line.stride == 1 && index + kLanes <= width) [[likely]] {
    if (line.element == Element::kFloat32) return load_floats(&line.at<float>(index));
    if (line.element == Element::kBFloat16) return load_floats(&line.at<BFloat16>(index));
    if (line.element == Element::kFloat16) return load_floats(&line.at<Half>(index));
    if (line.element == Element::kBool) return load_floats(&line.at<int8_t>(index));
  }
  return gather(line, index, width - index);
}

// The line holds floats.
RKNN_INLINE void write(Line line, int64_t index, int64_t width, F32 values) {
  if (line.stride != 1 || index + kLanes > width) [[unlikely]]
    return scatter(line, index, width - index, values);
  with_float_type(DType(line.element),
                  [&]<class T>(T) RKNN_INLINE_LAMBDA { store_floats(&line.at<T>(index), values); });
}

RKNN_INLINE I32 lane_numbers() {
  I32 numbers;
  unroll<kLanes>([&](int lane) RKNN_INLINE_LAMBDA { numbers[lane] = lane; });
  return numbers;
}

}  // namespace
}  // namespace rknn::fused
