// The host's loops over the NPU's operands: `active<Staging>()`. Each function is serial.
#pragma once

#include <cstdint>

#include "core/isa.h"
#include "core/stages.h"

namespace rknn::npu {

struct Staging {
  // Writes channels [begin, end) of native `target`, multiples of 32, from the channels of `source`
  // that are `first` further on. Values are kept exactly. Returns whether all are finite.
  bool (*stage)(const Weights& source, int64_t first, const Weights& target, int64_t begin,
                int64_t end);

  bool (*is_finite)(const void* halves, int64_t bytes);

  // One sum of native A times native B, and for fp16 the sum of its products' magnitudes.
  struct Sum {
    double value, magnitude;
  };
  Sum (*sum)(const Cells& a, int64_t slot, const Weights& b, int64_t channel);

  // Adds up the parts of a native int32 C, from row `first` on, into a native C of `rows` rows.
  void (*add_parts)(const Sums& sums, int64_t first, int64_t rows, int64_t columns, uint32_t* to);

  template <Isa>
  static const Staging& of();
};

}  // namespace rknn::npu
