// A strided tensor as the fused operators take it, and the walk over its rows.
#pragma once

#include <array>
#include <cstdint>

#include "core/base.h"

namespace rknn::fused {

// The first entries follow the order of DType. torch_rknn/compile/steps.py has the same list.
enum class Element : uint8_t { kFloat32, kFloat16, kBFloat16, kInt8, kBool, kInt64, kFloat64 };

constexpr int64_t size_of(Element element) {
  constexpr int64_t kBytes[] = {4, 2, 2, 1, 1, 8, 8};
  return kBytes[int(element)];
}

// The last dimension of an operand.
struct Line {
  char* data;
  Element element;
  int64_t stride;

  Line from(int64_t index) const {
    return {data + index * stride * size_of(element), element, stride};
  }
  template <class T>
  T& at(int64_t index) const {
    return reinterpret_cast<T*>(data)[index * stride];
  }
};

constexpr int kMaxRank = 6;

// An absent operand has no data and no dimensions. All others have at least one dimension.
struct Operand {
  char* data = nullptr;
  Element element = Element::kFloat32;
  int rank = 0;
  int64_t sizes[kMaxRank];
  int64_t strides[kMaxRank];  // in elements, and 0 where it is broadcast

  int64_t width() const { return sizes[rank - 1]; }
  int64_t rows() const {
    int64_t count = 1;
    for (int d = 0; d < rank - 1; ++d) count *= sizes[d];
    return count;
  }
  template <class... Index>
  Line line(Index... index) const {
    int64_t offset = 0;
    int d = 0;
    ((offset += index * strides[d++]), ...);
    return {data + offset * size_of(element), element, rank ? strides[rank - 1] : 0};
  }
};

// Calls body(lines) for rows [begin, end) of operands that share the first one's leading sizes.
template <size_t kCount, class Body>
void walk_rows(const std::array<Operand, kCount>& operands, int64_t begin, int64_t end, Body body) {
  const Operand& shape = operands[0];
  std::array<Line, kCount> lines;
  for (size_t i = 0; i < kCount; ++i) lines[i] = operands[i].line();
  int64_t index[kMaxRank] = {};
  const auto move = [&](int d, int64_t steps) {
    index[d] += steps;
    for (size_t i = 0; i < kCount; ++i) {
      if (operands[i].rank)
        lines[i].data += steps * operands[i].strides[d] * size_of(lines[i].element);
    }
  };
  for (int64_t d = shape.rank - 2, rest = begin; rest > 0; rest /= shape.sizes[d--])
    move(d, rest % shape.sizes[d]);
  for (int64_t row = begin; row < end; ++row) {
    if (row > begin) {
      int d = shape.rank - 2;
      for (; index[d] + 1 == shape.sizes[d]; --d) move(d, -index[d]);
      move(d, 1);
    }
    body(lines);
  }
}

}  // namespace rknn::fused
