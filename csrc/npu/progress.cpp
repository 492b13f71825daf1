#include "npu/progress.h"

#include <cstring>
#include <type_traits>

#include "cpu/driver.h"

namespace rknn::npu {
namespace {

template <class Void>
Void* row_of(const MatrixOf<Void>& matrix, int64_t row) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const uint8_t, uint8_t>;
  if (!matrix.data) return nullptr;
  return static_cast<Byte*>(matrix.data) + row * matrix.row_stride * size_of(matrix.dtype);
}

// The CPU engine computes whole rows, so the columns that are done are put back afterwards.
void finish_chunk(const Gemm& gemm, const Progress& done) {
  const int64_t bytes = done.columns_done * size_of(gemm.output.dtype);
  std::vector<uint8_t> saved(done.rows * bytes);
  for (int64_t i = 0; i < done.rows; ++i)
    std::memcpy(&saved[i * bytes], row_of(gemm.output, done.row + i), bytes);
  run_rows_on_cpu(gemm, done.row, done.rows);
  for (int64_t i = 0; i < done.rows; ++i) {
    if (!done.rows_left_to_cpu[i])
      std::memcpy(row_of(gemm.output, done.row + i), &saved[i * bytes], bytes);
  }
}

}  // namespace

void run_rows_on_cpu(const Gemm& gemm, int64_t row, int64_t rows) {
  Gemm part = gemm;
  part.m = rows;
  part.follows_previous = false;
  part.input.data = row_of(gemm.input, row);
  part.output.data = row_of(gemm.output, row);
  part.epilogue.gate.data = row_of(gemm.epilogue.gate, row);
  part.epilogue.residual.data = row_of(gemm.epilogue.residual, row);
  if (rows > 0) cpu::run({&part, 1});
}

void finish_on_cpu(std::span<const Gemm> gemms, const Progress& done) {
  if (done.product == 0 && done.row == 0 && done.slice == 0) return cpu::run(gemms);
  if (done.product == gemms.size()) return;

  const Gemm& current = gemms[done.product];
  if (done.slice > 0) finish_chunk(current, done);
  const int64_t row = done.row + (done.slice > 0 ? done.rows : 0);
  run_rows_on_cpu(current, row, current.m - row);

  std::vector<Gemm> rest(gemms.begin() + done.product + 1, gemms.end());
  if (rest.empty()) return;
  rest.front().follows_previous = false;
  cpu::run(rest);
}

}  // namespace rknn::npu
