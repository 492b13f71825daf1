#include "dispatch.h"

#include "cpu/driver.h"

namespace rknn {

void run(std::span<const Gemm> gemms) { cpu::run(gemms); }

}  // namespace rknn
