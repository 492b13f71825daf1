#include "quantize/weights.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "core/scratch.h"
#include "core/threads.h"

namespace rknn {
namespace {

// Calls body(item, scratch) for each item below `count`. The scratch is freed at the end, as
// packing is rare and memory is short while a model loads.
template <class Body>
void for_each_with_scratch(int64_t count, int64_t scratch_floats, const Body& body) {
  std::atomic<int64_t> next = 0;
  run_workers(std::min<int64_t>(count, max_workers()), [&] {
    Scratch scratch;
    for (int64_t item; (item = next.fetch_add(1, std::memory_order_relaxed)) < count;) {
      body(item, scratch.get<float>(scratch_floats));
    }
  });
}

}  // namespace

void column_energies(const FloatWeights& source, double* energies) {
  constexpr int64_t kParts = 8;  // fixed, so that the order of additions is too
  const int64_t padded_k = round_up(source.k, kGroupK);
  std::vector<double> parts(kParts * padded_k);
  const Quantizer& quantizer = active<Quantizer>();
  for_each_with_scratch(kParts, kBlockN * padded_k, [&](int64_t part, float* scratch) {
    for (int64_t first = part * kBlockN; first < source.n; first += kParts * kBlockN) {
      quantizer.add_energies(source, first, parts.data() + part * padded_k, scratch);
    }
  });
  std::fill_n(energies, source.k, 0.0);
  for (int64_t part = 0; part < kParts; ++part) {
    for (int64_t k = 0; k < source.k; ++k) energies[k] += parts[part * padded_k + k];
  }
}

void quantize_weights(const FloatWeights& source, const float* feedback, const Packed& target) {
  const Quantizer& quantizer = active<Quantizer>();
  const int64_t scratch_floats = Quantizer::kBlockScratch * target.weights.padded_k();
  for_each_with_scratch(
      ceil_div(source.n, kBlockN), scratch_floats, [&](int64_t block, float* scratch) {
        quantizer.quantize_block(source, block * kBlockN, feedback, target, scratch);
      });
}

void dequantize_weights(const Packed& source, std::span<const int64_t> channels, Matrix output) {
  const Quantizer& quantizer = active<Quantizer>();
  parallel_for(channels.size(), kBlockN, [&](int64_t begin, int64_t end) {
    thread_local Scratch scratch;  // kept: an embedding comes here for every token
    float* floats = scratch.get<float>(Quantizer::kChannelScratch * source.weights.padded_k());
    for (int64_t i = begin; i < end; ++i) {
      void* row = static_cast<char*>(output.data) + i * output.row_stride * size_of(output.dtype);
      quantizer.dequantize_channel(source, channels[i], {row, output.dtype}, floats);
    }
  });
}

}  // namespace rknn
