// The chip table: what each NPU computes and how it lays out its operands.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace rknn {

// How a [N, K] weight matrix is stored. format.h draws the layouts.
enum class Encoding : uint8_t {
  kInt8,
  kFloat16,
  kInt4,      // the NPU's: native tiles, two values a byte
  kStepped4,  // ours: a nibble times one integer step per 32 weights
};

// Native B: K is cut into segments, and each segment into tiles of n channels by k values.
struct Tiling {
  int32_t n = 0;
  int32_t k = 0;
  int32_t segment_k = 0;

  bool operator==(const Tiling&) const = default;
};

struct NativeShape {
  int32_t a_cell =
      0;  // consecutive K values of one row in native A; 0 where the chip lacks the type
  int32_t tile_n = 0;
  int32_t tile_k = 0;
  int32_t safe_k = 0;  // the longest K that boards are reported to run correctly and at speed
};

struct Chip {
  const char* name;
  int cores;
  uint32_t matmul_types;      // bit t is set if Rockchip documents librknnrt's matmul type t
  int32_t runtime_segment_k;  // where librknnrt itself cuts native B; 0 if it never does
  NativeShape float16, int8, int4;

  const NativeShape& shape(Encoding encoding) const {
    return encoding == Encoding::kFloat16 ? float16 : encoding == Encoding::kInt4 ? int4 : int8;
  }
};

std::span<const Chip> chips();

// Throws, listing the known names.
const Chip& find_chip(std::string_view name);

// RK3588. Checkpoints use its tiling, and so does a machine with no NPU.
const Chip& neutral_chip();

// How weights are packed for `chip`: its tiles, in segments that are each safe to run.
Tiling packed_tiling(const Chip& chip, Encoding encoding);

}  // namespace rknn
