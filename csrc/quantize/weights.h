// Between a Linear's float weight and its packed form. The results have the same bits on every
// kernel set and for any thread count.
#pragma once

#include <cstdint>
#include <span>

#include "core/gemm.h"
#include "core/isa.h"

namespace rknn {

// [n, k] floats with any strides.
struct FloatWeights {
  const void* data;
  DType dtype;
  int64_t n, k;
  int64_t n_stride, k_stride;  // in elements
};

// Writes each column's sum of squares, which is finite unless one of its weights is not.
void column_energies(const FloatWeights& source, double* energies);

// Fills the channel scales, steps and payload of `target`, whose input scales are set. The weights
// must be finite.
//
// `feedback` is null, or [padded k][padded k] for error feedback (GPTQ, in its LDL form). Write the
// Hessian of the rotated inputs as U^T D U, with U unit upper triangular: `feedback` holds U above
// the diagonal and D on it. Weights are rounded from the last to the first, each after adding
// U[k][j] times the error of every j > k.
void quantize_weights(const FloatWeights& source, const float* feedback, const Packed& target);

// Writes a row of `output` for each of `channels`, with balance and rotation undone.
void dequantize_weights(const Packed& source, std::span<const int64_t> channels, Matrix output);

// The serial pieces of the above. A block is the kBlockN channels from `first`.
struct Quantizer {
  void (*add_energies)(const FloatWeights& source, int64_t first, double* energies, float* scratch);
  void (*quantize_block)(const FloatWeights& source, int64_t first, const float* feedback,
                         const Packed& target, float* scratch);
  void (*dequantize_channel)(const Packed& source, int64_t channel, Matrix row, float* scratch);

  // In rows of padded K floats.
  static constexpr int64_t kBlockScratch = 2 * kBlockN + 1, kChannelScratch = 2;

  template <Isa>
  static const Quantizer& of();
};

}  // namespace rknn
