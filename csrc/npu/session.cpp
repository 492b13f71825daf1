#include "npu/session.h"

#include <algorithm>
#include <bit>

#include "core/threads.h"
#include "npu/trials.h"

namespace rknn::npu {
namespace {

constexpr const char* kNoNpu = "no Rockchip NPU on this machine";
constexpr const char* kForked = "a forked process cannot use its parent's NPU";
constexpr const char* kNotFinite = "the weights hold an infinity or NaN";
constexpr const char* kOnCpu = "torch_rknn goes on with the CPU: ";
constexpr size_t kMostTallies = 4096;

}  // namespace

Session::Session()
    : settings_(Settings::from_environment()),
      board_(Board::detect()),
      expects_npu_(board_.chip || !board_.device.empty() ||
                   !environment("TORCH_RKNN_RUNTIME").empty()) {
  check_cores(settings_);
}

void Session::check_cores(const Settings& settings) const {
  RKNN_CHECK(!board_.chip || settings.cores >> board_.chip->cores == 0,
             "expected cores (TORCH_RKNN_CORES) from 0 to ", board_.chip->cores - 1, " on ",
             board_.chip->name);
}

bool Session::is_cpu_only() const {
  if (settings_.device == Settings::kAuto) return !expects_npu_ || forked_ || exiting_;
  return settings_.device == Settings::kCpu || exiting_;
}

const char* Session::unavailable() const {
  if (!expects_npu_) return kNoNpu;
  if (settings_.device == Settings::kCpu) return Chooser::decide(settings_, 0, {}).reason;
  return forked_ ? kForked : failure_;
}

// The chip must be known.
Machine Session::machine() const {
  const int chosen = settings_.cores ? std::popcount(settings_.cores) : board_.chip->cores;
  const bool started = device_ && device_->is_started();
  return {*board_.chip, started ? device_->core_count() : chosen, max_workers()};
}

Device& Session::open() {
  if (forked_) throw Fault(kForked, "start it with spawn, or set TORCH_RKNN_DEVICE=auto");
  if (device_ && device_->is_started()) return *device_;
  if (!board_.chip)
    throw Fault(expects_npu_ ? "cannot tell which Rockchip chip this is" : kNoNpu,
                "in a container on a board, name the chip in TORCH_RKNN_CHIP; elsewhere set "
                "TORCH_RKNN_DEVICE to auto or cpu");
  try {
    if (!device_)
      device_ =
          std::make_unique<Device>(*board_.chip, environment("TORCH_RKNN_RUNTIME", "librknnrt.so"));
    device_->start(settings_);
  } catch (const Fault& fault) {
    // With rocket no library would help. Otherwise the kernel matters once there is a library.
    const auto kernel = board_.kernel_fault();
    if (kernel && fault.suggests_no_device)
      throw Fault(kernel->cause + " (" + fault.cause + ")", kernel->remedy);
    if (kernel && !device_ && board_.has_rocket) throw *kernel;
    throw;
  }
  has_started_ = true;
  for (const Fault& fault : device_->lost_cores()) warn(fault.what(), "torch_rknn: ");
  return *device_;
}

const char* Session::warn(const std::string& text, const char* consequence) {
  // Reasons must outlive the report and `reset`, which lets each be said again.
  static auto& lasting = *new std::set<std::string>;
  if (said_.insert(text).second) warnings_.push_back(consequence + text);
  return lasting.insert(text).first->c_str();
}

const char* Session::fall_back(const Fault& fault, bool for_good) {
  if (settings_.device == Settings::kNpu) throw fault;
  const char* reason = warn(fault.what(), kOnCpu);
  if (for_good && fault.kind != Fault::kBusy) failure_ = reason;
  return reason;
}

// Leaves the routes in `products_` if the answer is the NPU.
Verdict Session::choose(std::span<const Gemm> gemms) {
  const bool automatic = settings_.device == Settings::kAuto,
             timed = Chooser::needs_times(settings_);
  int64_t rows = 0;
  Times times;
  for (const Gemm& gemm : gemms) {
    if (!gemm.m || !gemm.weights.n) continue;
    if (!gemm.weights.k) return {false, "the product is empty"};
    if (const char* reason = obstacle(gemm)) {
      if (automatic) return {false, reason};
      throw Fault(reason, "set TORCH_RKNN_DEVICE=auto, which gives such products to the CPU");
    }
    rows = std::max(rows, gemm.m);
    if (timed && board_.chip) times += chooser_.forecast(machine(), gemm, settings_).times;
  }
  if (rows == 0) return {false, "the product is empty"};
  if (automatic && failure_) return {false, failure_};
  // What the CPU wins by far is not worth opening the device, or a measurement.
  times.npu /= 2;
  if (const Verdict early = Chooser::decide(settings_, rows, times); !early.npu && board_.chip)
    return early;

  Device& device = open();
  times = {};
  for (const Gemm& gemm : gemms) {
    if (Chooser::is_empty(gemm)) {
      products_.push_back({&gemm, {}});
      continue;
    }
    try {
      products_.push_back(device.route(gemm));
    } catch (const Fault& fault) {  // one type can be wrong while the others are right
      return {false, fall_back(fault, fault.kind != Fault::kLasting)};
    }
    if (!timed) continue;
    const Route& route = products_.back().route;
    if (!chooser_.has_measured(gemm, route))
      chooser_.learn(gemm, route, measure(device, gemm, route));
    times += chooser_.times(machine(), gemm, route);
  }
  return Chooser::decide(settings_, rows, times);
}

bool Session::run(std::span<const Gemm> gemms, Progress& done) {
  if (is_cpu_only()) return false;
  products_.clear();
  Verdict verdict;
  try {
    verdict = choose(gemms);
    if (verdict.npu && !device_->run(products_, done)) verdict = {false, kNotFinite};
  } catch (const Fault& fault) {
    verdict = {false, fall_back(fault, true)};
  }
  for (size_t i = 0; i < gemms.size(); ++i) {
    const Gemm& gemm = gemms[i];
    const Route route = verdict.npu ? products_[i].route : Route{};
    if (verdict.npu && !route.type) continue;
    Report::Key key{gemm.weights.k, gemm.weights.n, gemm.weights.encoding,
                    route.type,     route.in_place, verdict.reason};
    if (tally_.size() >= kMostTallies && !tally_.contains(key)) key.k = key.n = 0;
    Report::Count& count = tally_.try_emplace(key, Report::Count{gemm.m, gemm.m, 0}).first->second;
    count = {std::min(count.min_rows, gemm.m), std::max(count.max_rows, gemm.m), count.calls + 1};
  }
  return verdict.npu;
}

uint8_t* Session::place(const Packed& packed) {
  if (is_cpu_only() || forked_ || (failure_ && settings_.device == Settings::kAuto)) return nullptr;
  try {
    open();
  } catch (const Fault& fault) {
    fall_back(fault, true);
    return nullptr;
  }
  try {
    return device_->place(packed);
  } catch (const Fault& fault) {
    if (settings_.device == Settings::kNpu) throw;
    warn(fault.what(), "torch_rknn keeps some weights in ordinary memory: ");
    return nullptr;
  }
}

void Session::release(const void* address) {
  if (forked_ || exiting_) return;
  try {
    device_->release(address);
  } catch (const Fault& fault) {
    warn(fault.what(), "torch_rknn cannot free NPU memory: ");
  }
}

void Session::configure(const Settings& settings) {
  check_cores(settings);
  const bool restart =
      settings.cores != settings_.cores || settings.first_domain != settings_.first_domain;
  if (restart) reset();
  settings_ = settings;
}

void Session::reset() {
  if (device_ && !forked_ && !exiting_) device_->stop();
  chooser_ = {};
  failure_ = nullptr;
  said_.clear();
}

Forecast Session::forecast(const Gemm& gemm) const {
  Forecast forecast =
      board_.chip ? chooser_.forecast(machine(), gemm, settings_) : Forecast{{false, kNoNpu}};
  if (const char* reason = unavailable()) forecast.verdict = {false, reason};
  return forecast;
}

Report Session::report() const {
  Report report;
  report.chip = board_.chip;
  report.unavailable = unavailable();
  report.tally = tally_;
  if (!device_) return report;
  report.cores = device_->is_started() ? device_->core_count() : 0;
  report.contexts = device_->contexts().count();
  report.buffers = device_->domains().buffer_count() + device_->heap().slab_count();
  report.domains = device_->domains().open_ids();
  report.resident_bytes = device_->heap().bytes();
  return report;
}

Diagnosis Session::diagnose() {
  Diagnosis found;
  found.board = board_;
  if (!expects_npu_) return found;
  try {
    Device& device = open();
    found.cores = device.core_count();
    found.problems = device.lost_cores();
    for (const Type& type : kTypes) {
      if (!type.is_on(device.chip())) continue;
      try {
        device.trust(type);
        found.checks.emplace_back(type.name, "ok");
      } catch (const Fault& fault) {
        found.checks.emplace_back(type.name, fault.cause);
        if (!type.is_mixed()) found.problems.push_back(fault);
      }
    }
  } catch (const Fault& fault) {
    found.problems.push_back(fault);
    const auto kernel = board_.kernel_fault();
    if (!device_ && board_.chip && kernel && kernel->cause != fault.cause)
      found.problems.push_back(*kernel);
  }
  if (device_) found.runtime_path = device_->runtime().path();
  return found;
}

void Session::before_fork() {
  if (device_) device_->heap().before_fork();
}

void Session::in_child() {
  if (!device_) return;
  forked_ = true;
  device_->lock().close();
  device_->heap().remap_in_child();
}

void Session::at_exit() {
  if (std::exchange(exiting_, true) || forked_) return;
  try {
    // Never unlocked: the kernel frees the weights, which other threads may still be reading.
    device_->lock().lock();
    device_->stop();
  } catch (const Fault&) {
    // The lock is stuck, so the kernel frees everything.
  }
}

}  // namespace rknn::npu
