#include "cpu/blocks.h"

#include <algorithm>
#include <cstring>

#include "core/stages.h"

namespace rknn::cpu {
namespace {

Block even_block(const uint8_t* data, int64_t channel, int64_t group, int64_t half) {
  return {data, nullptr, channel, group, half, {0, 8 * channel, 16 * channel, 24 * channel}};
}

Block plain_block(const Weights& weights, const uint8_t* data, int64_t channel_bytes) {
  return even_block(data, channel_bytes, weights.bytes_of(kGroupK), weights.bytes_of(16));
}

}  // namespace

int64_t stretch_end(const Weights& weights, int64_t depth) {
  if (!weights.is_packed()) {
    const int64_t whole = weights.k / kGroupK * kGroupK;
    return depth < whole && weights.k_stride == 1 ? whole : weights.padded_k();
  }
  if (weights.encoding == Encoding::kStepped4) return weights.padded_k();
  return std::min(weights.padded_k(), weights.segment_start(depth) + weights.tiling.segment_k);
}

Block locate(const Weights& weights, int64_t column, int64_t depth) {
  if (!weights.is_packed()) {
    const int64_t channel_bytes = weights.bytes_of(weights.n_stride);
    return plain_block(weights, weights.data + column * channel_bytes + weights.bytes_of(depth),
                       channel_bytes);
  }
  if (weights.encoding == Encoding::kStepped4) {
    const int64_t offset = weights.step_offset(column, depth);
    return {weights.data + 16 * offset, weights.steps + offset};
  }
  const Tiling& tiling = weights.tiling;
  const int64_t offset = weights.native_offset_bytes(column, depth);
  const int64_t channel = weights.bytes_of(tiling.k);
  const auto octet = [&](int first) {
    return first < tiling.n ? first * channel
                            : weights.native_offset_bytes(column + first, depth) - offset;
  };
  // In one piece: a copy of a block that was just patched would stall on its stores.
  return {weights.data + offset,
          nullptr,
          channel,
          weights.bytes_of(tiling.n * kGroupK),
          weights.bytes_of(tiling.k == 16 ? tiling.n * 16 : 16),
          {0, octet(8), octet(16), octet(24)}};
}

Block readable(const Kernels& kernels, const Weights& weights, int64_t column, int64_t depth,
               int64_t groups, Scratch& spare) {
  if (weights.is_packed() && weights.encoding != Encoding::kInt4)
    return locate(weights, column, depth);
  const Block block = locate(weights, column, depth);
  const int64_t length = groups * kGroupK;
  if (weights.encoding == Encoding::kInt4) {
    int8_t* widened = spare.get<int8_t>(kBlockN * length);
    kernels.widen_int4(block, groups, widened);
    return even_block(reinterpret_cast<uint8_t*>(widened), kGroupK, kBlockN * kGroupK, 16);
  }
  const int64_t channels = std::min<int64_t>(kBlockN, weights.n - column);
  const int64_t present = std::min(length, weights.k - depth);
  if (channels == kBlockN && present == length) return block;

  const int64_t channel_bytes = weights.bytes_of(length);
  uint8_t* padded = spare.get<uint8_t>(kBlockN * channel_bytes);
  std::memset(padded, 0, kBlockN * channel_bytes);
  for (int64_t c = 0; c < channels; ++c) {
    std::memcpy(padded + c * channel_bytes, block.data + c * block.channel,
                weights.bytes_of(present));
  }
  return plain_block(weights, padded, channel_bytes);
}

}  // namespace rknn::cpu

void rknn::expand_stepped(const Weights& source, int64_t begin, int64_t end,
                          const Weights& target) {
  const cpu::Kernels& kernels = active<cpu::Kernels>();
  for (int64_t column = begin; column < end; column += kBlockN) {
    for (int64_t depth = 0, stop; depth < source.padded_k(); depth = stop) {
      stop = cpu::stretch_end(target, depth);
      kernels.expand_stepped(cpu::locate(source, column, depth), (stop - depth) / kGroupK,
                             cpu::locate(target, column, depth));
    }
  }
}
