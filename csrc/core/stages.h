// The work on either side of the product, which both engines share: `active<Stages>()`.
// Each function is serial, and may run on many threads for different rows or columns.
#pragma once

#include <cstdint>

#include "core/gemm.h"
#include "core/isa.h"

namespace rknn {

// What the prologue tells the epilogue about a row.
struct RowStats {
  // NaN for a row that holds an infinity or NaN and went to int8 or fp16; it is written as zeros.
  float scale;
  // Of the values as written: `sum` for an integer product, else `float_sum` if the epilogue has
  // zero points.
  int32_t sum;
  float float_sum;
};

// Prepared rows in the layout of the NPU's native A, [padded k / cell][rows][cell].
struct Cells {
  void* data;
  // Integer products: kInt8, or kInt16 with the same values. Float products: kFloat32, or kFloat16,
  // scaled by a power of two so that the row cannot overflow.
  DType dtype;
  int32_t cell;  // 4, 8, 16 or 32 values, and at least 8 bytes
  int64_t rows;
  // With an integer dtype, a float row is scaled to -127..127 and written in base kDigitBase. This
  // is the digit to take; the first is the quantized row.
  int32_t digit = 0;
};
constexpr float kDigitBase = 254;  // so that what rounding leaves fills -127..127 again

// Sums for the epilogue: int32 for an integer product, else fp32. Row r, column c is the total of
// parts[p][r * row_stride + c / 4 * cell_stride + c % 4], one part for each K segment. Native C has
// a row_stride of 4 and a cell_stride of 4 M. Columns are readable up to a multiple of 16.
struct Sums {
  const void* const* parts;
  int part_count;
  int64_t row_stride;
  int64_t cell_stride = 4;
};

// A rectangle of the output.
struct Region {
  int64_t row, rows, column, columns;
};

// The two halves of Stages, each from its own file.
struct InputStages {
  // Prepares input row `row` as row `slot` of `cells`, padding included.
  RowStats (*prologue)(const Gemm& gemm, int64_t row, const Cells& cells, int64_t slot);

  // The unnormalised Hadamard transform, in place, of each `block` of `count` values.
  void (*rotate)(float* values, int64_t count, int32_t block);

  template <Isa>
  static InputStages of();
};

struct Stages : InputStages {
  // Writes `region` of the output. `sums` and `stats` start at the region's first row and column.
  void (*epilogue)(const Gemm& gemm, const Region& region, const Sums& sums, const RowStats* stats);

  template <Isa>
  static const Stages& of();
};

// Expands channels [begin, end), multiples of 32, of kStepped4 `source` to step * nibble in the
// payload of `target`: kInt8 weights of the same n and k with any chip's tiling.
void expand_stepped(const Weights& source, int64_t begin, int64_t end, const Weights& target);

}  // namespace rknn
