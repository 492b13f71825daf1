#include "dispatch.h"

#include "npu/engine.h"

namespace rknn {

bool run(std::span<const Gemm> gemms) {
  npu::Progress done;
  if (npu::run(gemms, done)) return true;
  npu::finish_on_cpu(gemms, done);
  return false;
}

}  // namespace rknn
