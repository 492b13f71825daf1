// The one entry to every product: picks an engine and runs it.
#pragma once

#include <span>
#include <string>

#include "core/gemm.h"

namespace rknn {

// The products are independent, `follows_previous` aside, and share their parallel regions.
// Returns whether the NPU did it all.
bool run(std::span<const Gemm> gemms);

struct Choice {
  bool npu;
  std::string reason;
};

// What `auto` would do on `chip` by the cost model alone, with packed weights taken as placed. It
// needs no device and reads no data.
Choice choose_engine(const Gemm& gemm, const Chip& chip);

}  // namespace rknn
