// The one entry to every product: picks an engine and runs it.
#pragma once

#include <span>

#include "core/gemm.h"

namespace rknn {

// The products are independent, `follows_previous` aside, and share their parallel regions.
// Returns whether the NPU did it all.
bool run(std::span<const Gemm> gemms);

}  // namespace rknn
