// How far the NPU has come in a call, and how the CPU goes on from there.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/gemm.h"

namespace rknn::npu {

// Output is written in order: product by product, chunk by chunk, slice by slice. None may be
// computed twice, because an output can be its own gate or residual.
struct Progress {
  size_t product = 0;
  int64_t row = 0;  // where the current chunk starts
  // The rest matters only within a chunk, when `slice` is not 0.
  int64_t slice = 0;
  int64_t rows = 0;
  int64_t columns_done = 0;
  std::vector<bool> rows_left_to_cpu;
};

// Computes rows [row, row + rows) of the product on the CPU.
void run_rows_on_cpu(const Gemm& gemm, int64_t row, int64_t rows);

// Computes on the CPU all that has not been written.
void finish_on_cpu(std::span<const Gemm> gemms, const Progress& done);

}  // namespace rknn::npu
