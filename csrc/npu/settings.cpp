#include "npu/settings.h"

#include <algorithm>
#include <charconv>

#include "core/base.h"
#include "npu/abi.h"
#include "npu/system.h"

namespace rknn::npu {
namespace {

constexpr int kMostCores = 3;

std::string variable_of(std::string_view name) {
  std::string variable = "TORCH_RKNN_";
  for (char letter : name) variable += std::toupper(letter);
  return variable;
}

int64_t number(std::string_view name, std::string_view text, int64_t most) {
  int64_t value = -1;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  RKNN_CHECK(
      error == std::errc{} && end == text.data() + text.size() && value >= 0 && value <= most,
      "expected ", name, " (", variable_of(name), ") from 0 to ", most, ", got '", text, "'");
  return value;
}

}  // namespace

Settings Settings::from_environment() {
  Settings settings;
  for (const char* name : {"device", "cores", "first_domain", "min_rows"}) {
    const std::string value = environment(variable_of(name).c_str());
    if (!value.empty()) settings.set(name, value);
  }
  return settings;
}

void Settings::set(std::string_view name, std::string_view value) {
  if (name == "device") {
    const auto found = std::ranges::find(kDeviceNames, value);
    RKNN_CHECK(found != std::end(kDeviceNames),
               "expected device (TORCH_RKNN_DEVICE) to be auto, cpu or npu, got '", value, "'");
    device = Device(found - kDeviceNames);
  } else if (name == "cores") {
    cores = 0;
    for (size_t start = 0, end = 0; end != value.size(); start = end + 1) {
      end = std::min(value.find(',', start), value.size());
      cores |= 1u << number(name, value.substr(start, end - start), kMostCores - 1);
    }
  } else if (name == "first_domain") {
    first_domain = number(name, value, abi::kDomainCount - 1);
  } else {
    RKNN_CHECK(name == "min_rows", "there is no NPU setting named '", name, "'");
    min_rows = number(name, value, INT32_MAX);
  }
}

}  // namespace rknn::npu
