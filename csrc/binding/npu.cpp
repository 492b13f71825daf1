// The NPU engine's settings and reports, for torch_rknn/npu.py.
#include <sstream>

#include "binding/control.h"
#include "core/rows.h"

namespace rknn::binding {
namespace {

template <class T>
T next(std::istream& words) {
  T value{};
  words >> value;
  return value;
}

Packed next_packed(std::istream& words) {
  const auto* address = reinterpret_cast<const void*>(next<uintptr_t>(words));
  return open_packed(address, next<int64_t>(words));
}

Tiling neutral_tiling(const Packed& packed) {
  return packed_tiling(neutral_chip(), packed.weights.encoding);
}

}  // namespace

RKNN_CONTROL(npu_is_neutral) {
  std::istringstream words(argument);
  const Packed packed = next_packed(words);
  return packed.weights.tiling == neutral_tiling(packed) ? "true" : "false";
}

RKNN_CONTROL(npu_copy_neutral) {
  std::istringstream words(argument);
  const Packed packed = next_packed(words);
  retile(packed, neutral_tiling(packed), reinterpret_cast<void*>(next<uintptr_t>(words)));
  return "null";
}

}  // namespace rknn::binding
