// The process's dealings with the NPU: opening it when it is first wanted, choosing an engine,
// and remembering what ran where and what went wrong. One thread at a time; engine.cpp sees to it.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "npu/chooser.h"
#include "npu/device.h"
#include "npu/engine.h"

namespace rknn::npu {

class Session {
 public:
  // Reads the environment, and throws if it is not valid.
  Session();

  // Whether every product goes to the CPU, with nothing to record or to say.
  bool is_cpu_only() const;

  // These are described in engine.h.
  bool run(std::span<const Gemm> gemms, Progress& done);
  uint8_t* place(const Packed& packed);
  void release(const void* address);
  bool is_placed(const void* address) { return device_ && device_->heap().find(address); }
  const Settings& settings() const { return settings_; }
  void configure(const Settings& settings);
  void reset();
  Forecast forecast(const Gemm& gemm) const;
  Report report() const;
  void clear_report() { tally_.clear(); }
  Diagnosis diagnose();
  abi::Versions versions() { return open().versions(); }

  void before_fork();
  void in_child();
  void at_exit();

  std::vector<std::string> take_warnings() { return std::exchange(warnings_, {}); }
  bool has_started() const { return has_started_; }

 private:
  Machine machine() const;
  Device& open();
  void check_cores(const Settings& settings) const;
  Verdict choose(std::span<const Gemm> gemms);
  const char* unavailable() const;
  const char* warn(const std::string& text, const char* consequence);
  const char* fall_back(const Fault& fault, bool for_good);

  Settings settings_;
  Board board_;
  bool expects_npu_;  // on other machines its absence is no news
  std::unique_ptr<Device> device_;
  Chooser chooser_;
  std::vector<Product> products_;

  const char* failure_ = nullptr;  // why `auto` has given the NPU up
  bool has_started_ = false;
  bool forked_ = false;
  bool exiting_ = false;

  std::set<std::string> said_;
  std::vector<std::string> warnings_;
  std::map<Report::Key, Report::Count> tally_;
};

}  // namespace rknn::npu
