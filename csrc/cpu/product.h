// Some rows of one Gemm, on one thread at a time: their prologue, and any columns of their result.
#pragma once

#include <algorithm>

#include "core/stages.h"
#include "cpu/kernels.h"

namespace rknn::cpu {

class Product {
 public:
  Product(const Gemm& gemm, int64_t row, int64_t rows);

  // How many rows of `gemm` one Product should take at most.
  static int64_t max_rows(const Gemm& gemm);

  const Gemm& gemm() const { return *gemm_; }

  // Whether one task could take all of its columns.
  static bool is_narrow(const Gemm& gemm);

  // How many columns one call of `compute` should take, given time for that many.
  int64_t best_columns() const;

  // The prepared rows lie in memory of this size, which the caller owns and may share.
  int64_t bytes() const { return bytes_; }
  int64_t tiles() const { return tiles_; }
  void prepare(uint8_t* prepared, int64_t tile) const;

  // `column` is a multiple of 32, and every tile has been prepared.
  void compute(const uint8_t* prepared, int64_t column, int64_t columns) const;

 private:
  struct Piece {
    int64_t column, depth, groups;
  };
  // Rows are evened out: thirteen run as seven and six.
  int64_t first_row(int64_t tile) const {
    return tile * tile_rows_ + std::min(tile, longer_tiles_);
  }
  int64_t groups_at(int64_t depth) const;
  Ahead stored(int64_t column, int64_t depth) const;
  void multiply(const uint8_t* prepared, const Piece& piece, const Block& weights,
                const Ahead& ahead, uint32_t* sums, int64_t sums_stride) const;

  const Gemm* gemm_;
  const Kernels* kernels_;
  const Arithmetic* arithmetic_;
  const Reader* reader_;  // null for plain [K, N] weights
  const Kernel* kernel_;
  int64_t digits_;                    // rows that the kernels see for each row of the input
  int64_t row_, rows_, tiles_;        // `rows_` counts the kernels' rows
  int64_t tile_rows_, longer_tiles_;  // the first `longer_tiles_` have one row more
  int64_t max_groups_;                // of one call of the kernel
  // Prepared memory: the tiles' inputs, then at these offsets each row's stats, the start of its
  // sums, and the tiles' group offsets.
  int64_t stats_, starts_, group_offsets_, bytes_;
};

}  // namespace rknn::cpu
