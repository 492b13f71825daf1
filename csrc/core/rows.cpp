#include "core/rows.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/threads.h"

namespace rknn {
namespace {

// Calls visit(k, payload offset) for the channel's run of values in each tile.
template <class Visit>
void for_each_run(const Weights& weights, int64_t channel, Visit visit) {
  const Tiling& tiling = weights.tiling;
  const int64_t tile_bytes = weights.bytes_of(tiling.n * tiling.k);
  for (int64_t start = 0; start < weights.padded_k(); start += tiling.segment_k) {
    const int64_t end = std::min(start + tiling.segment_k, weights.padded_k());
    int64_t offset = weights.native_offset_bytes(channel, start);
    for (int64_t k = start; k < end; k += tiling.k, offset += tile_bytes) visit(k, offset);
  }
}

// Calls visit(k, payload offset) for each 4-byte word, and so each 8 values, of a stepped channel.
template <class Visit>
void for_each_word(const Weights& weights, int64_t channel, Visit visit) {
  const int64_t lane = channel % kBlockN;
  const int64_t first = 16 * weights.step_offset(channel - lane, 0) + 4 * lane;
  for (int64_t k = 0; k < weights.padded_k(); k += 8) visit(k, first + k / 8 * 4 * kBlockN);
}

int64_t step_index(const Weights& weights, int64_t channel, int64_t group) {
  return weights.step_offset(channel - channel % kBlockN, group * kGroupK) + channel % kBlockN;
}

constexpr uint32_t kLowNibbles = 0x0f0f0f0f;

// Four nibbles, one to a byte, as four int8.
uint32_t sign_extended(uint32_t nibbles) { return nibbles | (nibbles & 0x08080808) * 0x1e; }

// Runs are 32 or 64 bytes; a constant size makes each copy a move or two.
void copy_run(void* to, const void* from, int64_t bytes) {
  bytes == 32 ? std::memcpy(to, from, 32) : std::memcpy(to, from, 64);
}

}  // namespace

void write_channel(const Packed& packed, int64_t channel, const void* values, const int8_t* steps) {
  const Weights& weights = packed.weights;
  const auto* bytes = static_cast<const uint8_t*>(values);
  if (weights.encoding == Encoding::kStepped4) {
    for_each_word(weights, channel, [&](int64_t k, int64_t offset) {
      uint32_t quads[2];
      std::memcpy(quads, bytes + k, sizeof quads);
      const uint32_t word = (quads[0] & kLowNibbles) | (quads[1] & kLowNibbles) << 4;
      std::memcpy(packed.payload + offset, &word, sizeof word);
    });
    for (int64_t group = 0; group < weights.padded_k() / kGroupK; ++group) {
      packed.steps[step_index(weights, channel, group)] = steps[group];
    }
  } else if (weights.encoding == Encoding::kInt4) {
    for_each_run(weights, channel, [&](int64_t k, int64_t offset) {
      for (int i = 0; i < kGroupK / 2; ++i) {
        packed.payload[offset + i] = (bytes[k + 2 * i] & 15) | bytes[k + 2 * i + 1] << 4;
      }
    });
  } else {
    for_each_run(weights, channel, [&](int64_t k, int64_t offset) {
      copy_run(packed.payload + offset, bytes + weights.bytes_of(k),
               weights.bytes_of(weights.tiling.k));
    });
  }
}

void read_channel(const Weights& weights, int64_t channel, void* values, int8_t* steps) {
  auto* bytes = static_cast<uint8_t*>(values);
  if (weights.encoding == Encoding::kStepped4) {
    for_each_word(weights, channel, [&](int64_t k, int64_t offset) {
      uint32_t word;
      std::memcpy(&word, weights.data + offset, sizeof word);
      const uint32_t quads[] = {sign_extended(word & kLowNibbles),
                                sign_extended(word >> 4 & kLowNibbles)};
      std::memcpy(bytes + k, quads, sizeof quads);
    });
    for (int64_t group = 0; group < weights.padded_k() / kGroupK; ++group) {
      steps[group] = weights.steps[step_index(weights, channel, group)];
    }
  } else if (weights.encoding == Encoding::kInt4) {
    for_each_run(weights, channel, [&](int64_t k, int64_t offset) {
      for (int i = 0; i < kGroupK / 2; ++i) {
        bytes[k + 2 * i] = sign_extended(weights.data[offset + i] & 15);
        bytes[k + 2 * i + 1] = sign_extended(weights.data[offset + i] >> 4);
      }
    });
  } else {
    for_each_run(weights, channel, [&](int64_t k, int64_t offset) {
      copy_run(bytes + weights.bytes_of(k), weights.data + offset,
               weights.bytes_of(weights.tiling.k));
    });
  }
}

void retile(const Packed& source, Tiling tiling, void* buffer) {
  Header header = source.header;
  header.tiling = tiling;
  const Weights& weights = source.weights;
  const int64_t bytes = packed_bytes(header);
  const int64_t prefix_bytes = bytes - weights.bytes_of(weights.padded_n() * weights.padded_k());
  const bool unchanged = tiling == weights.tiling;
  std::memcpy(buffer, source.payload - prefix_bytes, unchanged ? bytes : prefix_bytes);
  if (unchanged) return;

  std::memcpy(buffer, &header, sizeof header);
  const Packed target = open_packed(buffer, bytes);
  parallel_for(weights.padded_n(), 4 * kBlockN, [&](int64_t begin, int64_t end) {
    std::vector<Half> values(weights.padded_k());
    for (int64_t channel = begin; channel < end; ++channel) {
      read_channel(weights, channel, values.data(), nullptr);
      write_channel(target, channel, values.data(), nullptr);
    }
  });
}

}  // namespace rknn
