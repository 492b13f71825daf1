// The CPU engine.
#pragma once

#include <span>

#include "core/gemm.h"
#include "core/threads.h"

namespace rknn::cpu {

void run(std::span<const Gemm> gemms);

// Pulls into this core's L2 what `worker` will read first when `gemms` run, until it is needed.
void prefetch(std::span<const Gemm> gemms, int worker, const IsNeeded& is_needed);

}  // namespace rknn::cpu
