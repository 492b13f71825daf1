// Affine quantization of runs of values, real = (stored - zero point) * scale: `active<Affine>()`.
#pragma once

#include <cstdint>

#include "core/base.h"
#include "core/isa.h"

namespace rknn {

// Value i of the run uses entry (first + i) / group of the scales and the zero points.
struct AffineRun {
  void* reals;
  DType real_dtype;
  void* stored;
  DType stored_dtype;  // kInt8, kUInt8 or kInt16
  int64_t count;
  const float* scales;
  const int32_t* zero_points;  // optional
  int64_t first, group;
};

// These are serial.
struct Affine {
  // Rounds half to even, and saturates to low..high. False if a value or a scale is NaN.
  bool (*quantize)(const AffineRun& run, int32_t low, int32_t high);
  void (*dequantize)(const AffineRun& run);

  // Two values to a byte, the even one low.
  void (*pack_nibbles)(const uint8_t* from, uint8_t* to, int64_t count);
  void (*unpack_nibbles)(const uint8_t* from, uint8_t* to, int64_t count, bool is_signed);

  template <Isa>
  static const Affine& of();
};

}  // namespace rknn
