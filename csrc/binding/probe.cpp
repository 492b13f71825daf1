// The hardware probes, spread over torch's threads as the kernels are.
#include "probe/probe.h"

#include "binding/tensors.h"
#include "core/threads.h"

namespace rknn::binding {
namespace {

int64_t read(Tensor buffer) {
  RKNN_CHECK(buffer.scalar_type() == ScalarType::Char && buffer.is_contiguous() &&
                 buffer.numel() % Probes::kReadUnit == 0,
             "expected contiguous int8 values, a multiple of ", Probes::kReadUnit, " in number");
  const char* bytes = static_cast<const char*>(buffer.data_ptr());
  std::atomic<int64_t> checksum = 0;
  parallel_for(buffer.numel(), 1 << 20, [&](int64_t begin, int64_t end) {
    checksum += active<Probes>().read(bytes + begin, end - begin);
  });
  return checksum;
}

int64_t multiply(int64_t count, bool floats) {
  const Probes& probes = active<Probes>();
  std::atomic<int64_t> checksum = 0;
  parallel_for(count, 1 << 21, [&](int64_t begin, int64_t end) {
    checksum += (floats ? probes.multiply_floats : probes.multiply_ints)(end - begin);
  });
  return checksum;
}

}  // namespace

STABLE_TORCH_LIBRARY(rknn_probe, m) {
  m.def("read(Tensor buffer) -> int");
  m.def("multiply(int count, bool floats) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(rknn_probe, CompositeExplicitAutograd, m) {
  m.impl("read", TORCH_BOX(&read));
  m.impl("multiply", TORCH_BOX(&multiply));
}

}  // namespace rknn::binding
