// The CPU engine.
#pragma once

#include <span>

#include "core/gemm.h"

namespace rknn::cpu {

void run(std::span<const Gemm> gemms);

}  // namespace rknn::cpu
