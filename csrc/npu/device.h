// An open NPU, with all that this process holds on it. One thread at a time may use it.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "npu/pipeline.h"
#include "npu/settings.h"
#include "npu/system.h"

namespace rknn::npu {

class Device {
 public:
  // Loads the runtime, and touches nothing else.
  Device(const Chip& chip, const std::string& runtime);
  Device(const Device&) = delete;

  // Finds the cores that work among those chosen. It must succeed before any of the calls below.
  void start(const Settings& settings);
  bool is_started() const { return cores_ != nullptr; }

  // Frees all but the resident weights, and forgets what was learnt.
  void stop();

  // The type's layout, once it has passed the known-answer check; else throws why it has not.
  const Layout& trust(const Type& type);

  // By the best type that can be trusted.
  Product route(const Gemm& gemm);

  // As Pipeline::run. When memory or descriptors run out, it goes on with less.
  bool run(std::span<const Product> products, Progress& done);

  // A copy in NPU memory, or null if no route would read it in place.
  uint8_t* place(const Packed& packed);
  void release(const void* address);

  abi::Versions versions();

  const Chip& chip() const { return chip_; }
  const Runtime& runtime() const { return runtime_; }
  int core_count() const { return cores_->count(); }
  const std::vector<Fault>& lost_cores() const { return lost_cores_; }
  const Domains& domains() const { return domains_; }
  const Contexts& contexts() const { return contexts_; }
  Heap& heap() { return heap_; }
  ProcessLock& lock() { return lock_; }

 private:
  Layout reported_layout(const Type& type);
  void check_known_answer(const Type& type, Layout layout);
  void trim();

  const Chip& chip_;
  Runtime runtime_;
  ProcessLock lock_;
  Domains domains_{runtime_};
  Contexts contexts_{runtime_};
  Heap heap_{domains_, contexts_};
  std::unique_ptr<Cores> cores_;

  std::map<const Type*, Layout> trusted_;
  std::map<const Type*, Fault> distrusted_;
  std::vector<Fault> lost_cores_;
  std::optional<Fault> heap_full_;  // until something is released
  int64_t refused_bytes_ = 0;
  int64_t max_rows_ = kMaxRows;
  bool ran_out_before_ = false;
  uint64_t random_ = 0;
};

}  // namespace rknn::npu
