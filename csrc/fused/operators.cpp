// Spreads the row-wise operators over the workers.
#include "fused/operators.h"

#include <cstring>

#include "core/threads.h"
#include "fused/kernels.h"

namespace rknn::fused {
namespace {

// Elements that a worker claims at once: a few microseconds, the cost of a parallel region.
constexpr int64_t kGrain = 16384;

template <size_t kCount, class Body>
void for_rows(const std::array<Operand, kCount>& operands, int64_t width, const Body& body) {
  parallel_for(operands[0].rows(), ceil_div(kGrain, std::max<int64_t>(width, 1)),
               [&](int64_t begin, int64_t end) { walk_rows(operands, begin, end, body); });
}

// Joins neighbouring dimensions that every operand steps through as one, for longer lines.
void coalesce(std::array<Operand, 3>& operands) {
  const Operand shape = operands[0];
  int last = 0;
  for (int d = 1; d < shape.rank; ++d) {
    if (shape.sizes[d] == 1) continue;
    const bool joins =
        operands[0].sizes[last] == 1 || std::ranges::all_of(operands, [&](const Operand& operand) {
          return !operand.rank || operand.strides[last] == operand.strides[d] * shape.sizes[d];
        });
    const int64_t size = shape.sizes[d] * (joins ? operands[0].sizes[last] : 1);
    last += !joins;
    for (Operand& operand : operands) {
      if (!operand.rank) continue;
      operand.sizes[last] = size;
      operand.strides[last] = operand.strides[d];
    }
  }
  for (Operand& operand : operands) operand.rank = operand.rank ? last + 1 : 0;
}

// Positions and lengths, which are short. Unsigned arithmetic wraps as ATen's does.
void map_integers(Function function, Line out, Line a, Line b, int64_t first, int64_t width) {
  for (int64_t i = 0; i < width; ++i) {
    const uint64_t x = a.at<uint64_t>(i), y = b.data ? b.at<uint64_t>(i) : 0;
    out.at<uint64_t>(i) = function == Function::kIota  ? x + first + i
                          : function == Function::kMul ? x * y
                          : function == Function::kSub ? x - y
                                                       : x + y;
  }
}

void map_line(const LineKernels& kernels, Function function, const std::array<Line, 3>& lines,
              int64_t first, int64_t width) {
  const Line out = lines[0].from(first), a = lines[1].from(first), b = lines[2].from(first);
  if (function == Function::kCopy && out.element == a.element && out.stride == 1 && a.stride == 1)
    std::memmove(out.data, a.data, width * size_of(out.element));
  else if (out.element == Element::kInt64)
    map_integers(function, out, a, b, first, width);
  else
    kernels.map(function, out, a, b, width);
}

}  // namespace

void map(Function function, std::array<Operand, 3> operands) {
  if (operands[0].rows() * operands[0].width() == 0) return;
  coalesce(operands);
  const LineKernels& kernels = active<LineKernels>();
  const int64_t width = operands[0].width(), pieces = width / kGrain;
  if (pieces < 2) {
    return for_rows(operands, width,
                    [&](const auto& lines) { map_line(kernels, function, lines, 0, width); });
  }
  parallel_for(operands[0].rows() * pieces, 1, [&](int64_t task, int64_t) {
    const int64_t row = task / pieces, piece = task % pieces, first = piece * kGrain;
    walk_rows(operands, row, row + 1, [&](const auto& lines) {
      map_line(kernels, function, lines, first, piece + 1 < pieces ? kGrain : width - first);
    });
  });
}

void normalize(Norm norm, const std::array<Operand, 4>& operands, float epsilon) {
  const LineKernels& kernels = active<LineKernels>();
  const int64_t width = operands[1].width();
  for_rows(operands, width,
           [&](const auto& lines) { kernels.normalize(norm, lines, epsilon, width); });
}

void rotate(std::array<Operand, 4> operands) {
  // Heads are a transposed view of a projection's rows, which are best walked as they lie.
  const Operand& out = operands[0];
  if (out.rank == 4 && out.strides[1] < out.strides[2]) {
    for (Operand& operand : operands) {
      std::swap(operand.sizes[1], operand.sizes[2]);
      std::swap(operand.strides[1], operand.strides[2]);
    }
  }
  const LineKernels& kernels = active<LineKernels>();
  const int64_t width = operands[0].width();
  for_rows(operands, width, [&](const auto& lines) { kernels.rotate(lines, width); });
}

void write_cache(const Operand& cache, const Operand& values, const Operand& positions) {
  const int64_t heads = values.sizes[1], count = values.sizes[2], width = values.width();
  const Line position = positions.line();
  for (int64_t i = 0; i < count; ++i) {
    RKNN_CHECK(position.at<uint64_t>(i) < uint64_t(cache.sizes[2]), "index ",
               position.at<int64_t>(i), " is out of bounds for a cache of ", cache.sizes[2],
               " positions");
  }
  const LineKernels& kernels = active<LineKernels>();
  parallel_for(values.sizes[0] * heads, ceil_div(kGrain, std::max<int64_t>(count * width, 1)),
               [&](int64_t begin, int64_t end) {
                 for (int64_t task = begin; task < end; ++task) {
                   const int64_t batch = task / heads, head = task % heads;
                   for (int64_t i = 0; i < count; ++i) {
                     const Line slot = cache.line(batch, head, position.at<int64_t>(i));
                     map_line(kernels, Function::kCopy, {slot, values.line(batch, head, i), {}}, 0,
                              width);
                   }
                 }
               });
}

}  // namespace rknn::fused
