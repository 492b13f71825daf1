// Bare loops that show what the hardware can do, for the benchmarks to measure the kernels against.
// Each returns a checksum, so that the compiler cannot drop its work.
#pragma once

#include <cstdint>

#include "core/isa.h"

namespace rknn {

struct Probes {
  static constexpr int64_t kReadUnit = 4096;

  int32_t (*read)(const char* from, int64_t bytes);  // a multiple of kReadUnit
  // About `count` multiply-adds on registers alone: int8 into int32 sums, or fp32.
  int32_t (*multiply_ints)(int64_t count);
  int32_t (*multiply_floats)(int64_t count);

  template <Isa>
  static const Probes& of();
};

}  // namespace rknn
