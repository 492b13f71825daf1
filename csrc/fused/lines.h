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

// These two take a Line in pieces. Passed whole, it is built on the stack for every vector, and
// that copy waits for all earlier stores, which made a norm five times slower.
[[gnu::noinline]] inline F32 gather(char* data, Element element, int64_t stride, int64_t index,
                                    int64_t count) {
  const Line line{data, element, stride};
  F32 values{};
  for (int lane = 0; lane < min<int64_t>(count, kLanes); ++lane)
    values[lane] = read_one(line, index + lane);
  return values;
}

[[gnu::noinline]] inline void scatter(char* data, Element element, int64_t stride, int64_t index,
                                      int64_t count, F32 values) {
  const Line line{data, element, stride};
  with_float_type(DType(line.element), [&]<class T>(T) {
    T narrow[kLanes];
    store_floats(narrow, values);
    for (int lane = 0; lane < min<int64_t>(count, kLanes); ++lane)
      line.at<T>(index + lane) = narrow[lane];
  });
}

// The values from `index` on, of a line that is `width` long. Lanes past its end are zero.
RKNN_INLINE F32 read(const Line& line, int64_t index, int64_t width) {
  if (line.stride == 1 && index + kLanes <= width) [[likely]] {
    if (line.element == Element::kFloat32) return load_floats(&line.at<float>(index));
    if (line.element == Element::kBFloat16) return load_floats(&line.at<BFloat16>(index));
    if (line.element == Element::kFloat16) return load_floats(&line.at<Half>(index));
    if (line.element == Element::kBool) return load_floats(&line.at<int8_t>(index));
  }
  return gather(line.data, line.element, line.stride, index, width - index);
}

// The line holds floats.
RKNN_INLINE void write(const Line& line, int64_t index, int64_t width, F32 values) {
  if (line.stride != 1 || index + kLanes > width) [[unlikely]]
    return scatter(line.data, line.element, line.stride, index, width - index, values);
  with_float_type(DType(line.element),
                  [&]<class T>(T) RKNN_INLINE_LAMBDA { store_floats(&line.at<T>(index), values); });
}

// Whole vectors of one type, which need none of those branches.
template <class T>
struct DenseLine {
  T* data;
};
template <class T>
RKNN_INLINE F32 read(DenseLine<T> line, int64_t index, int64_t) {
  return load_floats(line.data + index);
}
template <class T>
RKNN_INLINE void write(DenseLine<T> line, int64_t index, int64_t, F32 values) {
  store_floats(line.data + index, values);
}

// Calls body on the four lines, as DenseLines if they all are for runs of `length`.
template <class Body>
RKNN_INLINE void with_lines(const std::array<Line, 4>& lines, int64_t length, Body body) {
  bool dense = length % kLanes == 0;
  for (const Line& line : lines)
    dense &= !line.data || (line.stride == 1 && line.element == lines[0].element);
  if (!dense) return body(lines[0], lines[1], lines[2], lines[3]);
  with_float_type(DType(lines[0].element), [&]<class T>(T) RKNN_INLINE_LAMBDA {
    const auto line = [&](int i) RKNN_INLINE_LAMBDA {
      return DenseLine<T>{reinterpret_cast<T*>(lines[i].data)};
    };
    body(line(0), line(1), line(2), line(3));
  });
}

RKNN_INLINE I32 lane_numbers() {
  I32 numbers;
  unroll<kLanes>([&](int lane) RKNN_INLINE_LAMBDA { numbers[lane] = lane; });
  return numbers;
}

}  // namespace
}  // namespace rknn::fused
