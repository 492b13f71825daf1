// What the user chooses, by environment variable or by call.
#pragma once

#include <cstdint>
#include <string_view>

namespace rknn::npu {

struct Settings {
  enum Device { kAuto, kCpu, kNpu };
  static constexpr const char* kDeviceNames[] = {"auto", "cpu", "npu"};

  Device device = kAuto;
  uint32_t cores = 0;  // one bit each; 0 for all
  int first_domain = 0;
  int64_t min_rows = 0;  // `auto` takes the NPU from this many rows; 0 leaves it to the cost model

  // Each field is read from TORCH_RKNN_ and its name in capitals.
  static Settings from_environment();

  // Sets the field of that name from text. Throws if the text is not valid.
  void set(std::string_view name, std::string_view value);
};

}  // namespace rknn::npu
