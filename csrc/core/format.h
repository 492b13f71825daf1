// The packed format: one flat buffer that describes itself, little-endian.
//
//   header | input scales | channel scales | column sums | steps | payload
//   64 B     f32[K]         f32[N]           i32[N]        i8
//
// N and K are padded with zero weights. Each section starts on a multiple of 64 bytes, and all but
// the header and the payload are optional. The size does not depend on the tiling.
//
// Payload of kInt8, kFloat16 and kInt4, the NPU's native B (kInt4: even k in the low nibble):
//   [K segment][N / tile.n][segment's K / tile.k][tile.n][tile.k]
//
// Payload of kStepped4, where weight = step * nibble, in blocks of 32 channels and groups of 32 k:
//   steps    [block][group][32 channels]
//   nibbles  [block][group][4 lines][32 channels][4 bytes]
// Byte b of line j holds k = 8j + b in its low nibble and k = 8j + 4 + b in its high one, in two's
// complement. So a 32-bit lane is one channel, and a dot product needs no horizontal sum.
#pragma once

#include <cstdint>

#include "core/base.h"
#include "core/chips.h"

namespace rknn {

constexpr int kGroupK = 32;   // K is padded to this, and one step covers this many weights
constexpr int kBlockN = 32;   // N is padded to this (kInt4: to 64)
constexpr int kMaxStep = 15;  // so that step * nibble fits int8
constexpr int kMaxRotation = 512;
constexpr int64_t kMaxIntegerK = 131071;  // 128 * 128 * K fits int32
constexpr uint16_t kFormatVersion = 1;

// The right-hand side of a product, as [n, k].
struct Weights {
  Encoding encoding = Encoding::kInt8;
  int64_t n = 0;
  int64_t k = 0;
  const uint8_t* data = nullptr;
  const int8_t* steps = nullptr;  // kStepped4 only
  Tiling tiling;
  // With no tiling, `data` is a plain kInt8 or kFloat16 matrix. One of these strides is then 1.
  int64_t n_stride = 0;
  int64_t k_stride = 0;

  bool is_packed() const { return tiling.n != 0; }
  int64_t padded_n() const { return round_up(n, encoding == Encoding::kInt4 ? 64 : kBlockN); }
  int64_t padded_k() const { return round_up(k, kGroupK); }
  int64_t bytes_of(int64_t values) const {
    if (encoding == Encoding::kInt8) return values;
    return encoding == Encoding::kFloat16 ? values * 2 : values / 2;
  }

  // Every size of a tiling is a power of two.
  int64_t segment_start(int64_t depth) const { return depth & -int64_t{tiling.segment_k}; }

  // Where the weight of `channel` at `depth` lies in a native payload.
  int64_t native_offset_bytes(int64_t channel, int64_t depth) const {
    const int64_t start = segment_start(depth);
    const int64_t rest = padded_k() - start;
    const int64_t length = rest < tiling.segment_k ? rest : tiling.segment_k;
    const int64_t in_n = channel & (tiling.n - 1), in_k = depth & (tiling.k - 1);
    return bytes_of(start * padded_n() + (channel - in_n) * length +
                    (depth - start - in_k) * tiling.n + in_n * tiling.k + in_k);
  }

  // Where the steps of a block's group lie in `steps`. Its nibbles lie at 16 times that in `data`.
  int64_t step_offset(int64_t block_start, int64_t group_start) const {
    return block_start * (padded_k() / kGroupK) + group_start;
  }
};

struct Header {
  enum Flags : uint8_t {
    kInputScales = 1,
    kChannelScales = 2,
    kColumnSums = 4,
    kFloatActivations = 8,  // a Linear's inputs stay float: fp16, w8a16 and w4a16
    kWasUnsigned = 16,      // the source was uint8, and is stored less 128
  };

  char magic[4] = {'R', 'K', 'N', 'N'};
  uint16_t version = kFormatVersion;
  Encoding encoding = Encoding::kInt8;
  uint8_t flags = 0;
  int32_t n = 0;
  int32_t k = 0;
  Tiling tiling;
  int32_t rotation = 0;  // the Hadamard block, which divides padded K; 0 for none
  uint8_t reserved[32] = {};
};
static_assert(sizeof(Header) == 64);

// A view of a packed buffer. Absent sections are null.
struct Packed {
  Header header;
  Weights weights;
  // x * input_scales, then an unnormalised Hadamard transform, is what meets the weights. So these
  // hold the balance, the signs and the 1 / sqrt(rotation).
  float* input_scales = nullptr;
  float* channel_scales = nullptr;
  int32_t* column_sums = nullptr;
  int8_t* steps = nullptr;
  uint8_t* payload = nullptr;
};

// Throws if the header is not valid.
int64_t packed_bytes(const Header& header);

// Writes the header to `buffer`, of packed_bytes(header), and zeroes the rest.
Packed create_packed(const Header& header, void* buffer);

// Throws unless the buffer is whole, of a known version, and aligned to 4 bytes.
Packed open_packed(const void* buffer, int64_t bytes);

}  // namespace rknn
