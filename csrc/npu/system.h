// What the engine needs from Linux: the board's identity, descriptors, and a lock among processes.
#pragma once

#include <optional>
#include <string>

#include "core/chips.h"
#include "npu/fault.h"

namespace rknn::npu {

// The variable's value, or `fallback` if it is unset or empty.
std::string environment(const char* name, const char* fallback = "");

struct Board {
  const Chip* chip = nullptr;
  std::string device;  // the node of Rockchip's driver, if the kernel has one
  bool has_rocket = false;

  // From TORCH_RKNN_CHIP, the device tree and sysfs. Throws if the variable names no known chip.
  static Board detect();

  bool can_open_device() const;

  // What is wrong with the kernel or the device node. It explains a failure, and never predicts
  // one: only librknnrt knows which nodes it can use.
  std::optional<Fault> kernel_fault() const;
};

// librknnrt crashes when descriptors run out, and the program needs some too. Both functions first
// raise the soft limit if that helps. Contexts that only save time may fill 5/8 of the limit;
bool has_spare_descriptors();
// and beyond 7/8 this throws.
void require_descriptors();

// Processes that run in different IOMMU domains at once have panicked kernels. Not thread-safe.
class ProcessLock {
 public:
  ProcessLock();
  ProcessLock(const ProcessLock&) = delete;
  ~ProcessLock() { close(); }

  // Recursive. Throws a kBusy fault rather than wait for ever behind a stopped process.
  void lock();
  void unlock();

  // A child must do this, or the lock would outlive a parent that dies holding it.
  void close();

 private:
  std::string path_;
  int descriptor_;
  int depth_ = 0;
  bool gave_up_ = false;
};

}  // namespace rknn::npu
