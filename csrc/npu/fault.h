// Why the NPU cannot do something. `auto` answers a Fault with the CPU, and `npu` raises it.
#pragma once

#include <stdexcept>
#include <string>

namespace rknn::npu {

struct Fault : std::runtime_error {
  enum Kind {
    kLasting,
    kExhausted,  // memory or descriptors ran out: using less may help
    kBusy,       // another process has the NPU: a later call may succeed
  };

  Fault(const std::string& cause, const std::string& remedy, Kind kind = kLasting)
      : std::runtime_error(cause + "; " + remedy), cause(cause), remedy(remedy), kind(kind) {}

  std::string cause;
  std::string remedy;
  Kind kind;
  bool suggests_no_device = false;  // librknnrt answered as it does when it cannot open one
};

inline constexpr const char* kUpdateRemedy =
    "install librknnrt 2.3.2 and a kernel with rknpu driver 0.9.8, or newer ones";

}  // namespace rknn::npu
