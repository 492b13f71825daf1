#include "npu/system.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <vector>

namespace rknn::npu {
namespace {

namespace fs = std::filesystem;

std::string contents(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

std::vector<fs::path> children(const fs::path& directory) {
  std::error_code absent;
  return {fs::directory_iterator(directory, absent), fs::directory_iterator()};
}

bool has(const std::string& text, const std::string& part) { return text.find(part) != text.npos; }

// A prefix is enough, so that rk3588s and rk3588-rknpu both mean rk3588.
const Chip* chip_in(const std::string& compatible) {
  for (const Chip& chip : chips())
    if (has(compatible, std::string("rockchip,") + chip.name)) return &chip;
  return nullptr;
}

// New descriptors take the lowest free numbers, so these tell how full the table is. One would not
// do: it may fill the only gap, and a context needs several.
rlim_t next_descriptors_end() {
  std::array<int, 4> probes{open("/", O_PATH | O_CLOEXEC)};
  for (size_t i = 1; i < probes.size(); ++i) probes[i] = fcntl(probes[0], F_DUPFD_CLOEXEC, 0);
  for (const int probe : probes)
    if (probe >= 0) close(probe);
  return probes.back() >= 0 ? probes.back() : RLIM_INFINITY;
}

bool descriptors_below(rlim_t eighths) {
  constexpr rlim_t kWanted = 16384;  // enough for the most contexts that we keep
  rlimit limit;
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlim_t used = std::min(next_descriptors_end(), limit.rlim_cur);
  if (used >= limit.rlim_cur / 2 && limit.rlim_cur < std::min(limit.rlim_max, kWanted)) {
    const rlimit raised{std::min(limit.rlim_max, kWanted), limit.rlim_max};
    if (setrlimit(RLIMIT_NOFILE, &raised) == 0) limit = raised;
  }
  return used < limit.rlim_cur / 8 * eighths;
}

}  // namespace

std::string environment(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value && *value ? value : fallback;
}

Board Board::detect() {
  const fs::path root = environment("TORCH_RKNN_ROOT", "/");
  Board board;
  std::string compatible = contents(root / "proc/device-tree/compatible");
  // Containers hide the device tree, but sysfs repeats the NPU's own entry.
  for (const fs::path& node : children(root / "sys/class/drm")) {
    const std::string event = contents(node / "device/uevent");
    if (!node.filename().string().starts_with("renderD") || !has(event, "DRIVER=RKNPU")) continue;
    board.device = root / "dev/dri" / node.filename();
    compatible += event;
  }
  std::error_code absent;
  if (board.device.empty() && fs::exists(root / "sys/class/misc/rknpu", absent))
    board.device = root / "dev/rknpu";
  for (const fs::path& node : children(root / "sys/class/accel")) {
    const std::string event = contents(node / "device/uevent");
    if (!has(event, "DRIVER=rocket")) continue;
    board.has_rocket = true;
    compatible += event;
  }

  const std::string name = environment("TORCH_RKNN_CHIP");
  board.chip = chip_in(name.empty() ? compatible : "rockchip," + name);
  if (!name.empty() && !board.chip) {
    try {
      find_chip(name);
    } catch (const std::exception& error) {
      throw std::runtime_error(std::string("TORCH_RKNN_CHIP: ") + error.what());
    }
  }
  return board;
}

bool Board::can_open_device() const { return access(device.c_str(), R_OK | W_OK) == 0; }

std::optional<Fault> Board::kernel_fault() const {
  if (device.empty() && has_rocket)
    return Fault("the NPU is under the mainline rocket driver, which librknnrt cannot use",
                 "boot Rockchip's 5.10 or 6.1 kernel, which has the rknpu driver");
  if (device.empty())
    return Fault("there is no NPU device: no rknpu driver is loaded",
                 "boot Rockchip's 5.10 or 6.1 kernel with the NPU enabled in its device tree");
  if (can_open_device()) return std::nullopt;
  if (errno == ENOENT)
    return Fault("the NPU device " + device + " is missing",
                 "pass it to the container with --device " + device);
  return Fault(
      "no permission to open the NPU device " + device,
      "join the group that owns it (sudo usermod -aG render,video $USER) and log in again");
}

bool has_spare_descriptors() { return descriptors_below(5); }

void require_descriptors() {
  if (descriptors_below(7)) return;
  throw Fault("too few file descriptors are left for the NPU", "raise the limit (ulimit -n)",
              Fault::kExhausted);
}

ProcessLock::ProcessLock() : path_(environment("TORCH_RKNN_LOCK", "/dev/shm/torch-rknn.lock")) {
  // Linux refuses O_CREAT on another user's file in a sticky directory, hence the two tries.
  constexpr int kFlags = O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
  descriptor_ = open(path_.c_str(), kFlags | O_CREAT | O_EXCL, 0644);
  if (descriptor_ >= 0)
    fchmod(descriptor_, 0644);  // for every user, whatever our umask
  else if (errno == EEXIST)
    descriptor_ = open(path_.c_str(), kFlags);
  if (descriptor_ < 0)
    throw Fault("cannot open the NPU lock " + path_ + ": " + std::strerror(errno),
                "name a file that all users of the NPU can read in TORCH_RKNN_LOCK");
}

void ProcessLock::lock() {
  // flock has no timeout. Sleeps are counted, not timed, so that being stopped costs no patience.
  constexpr int kSleepMicroseconds = 250, kPatience = 40'000;
  for (int sleeps = 0; depth_ == 0 && flock(descriptor_, LOCK_EX | LOCK_NB) != 0; ++sleeps) {
    if (gave_up_ || sleeps == kPatience) {
      gave_up_ = true;
      throw Fault("another process has held the NPU lock " + path_ + " for over 10 s",
                  "resume or end that process", Fault::kBusy);
    }
    usleep(kSleepMicroseconds);
  }
  gave_up_ = false;
  ++depth_;
}

void ProcessLock::unlock() {
  if (--depth_ == 0) flock(descriptor_, LOCK_UN);
}

void ProcessLock::close() {
  if (descriptor_ >= 0) ::close(descriptor_);
  descriptor_ = -1;
}

}  // namespace rknn::npu
