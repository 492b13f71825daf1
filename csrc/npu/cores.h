// A queue for each NPU core, served by threads because librknnrt's run blocks. A core gets one run
// at a time, and meanwhile a second thread syncs and binds the next job, which can take as long.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "npu/runtime.h"

namespace rknn::npu {

// One tile's work on the device: a run for each K segment. Its owner keeps it until it is done.
struct Job {
  struct Run {
    std::shared_ptr<Context> context;
    abi::Memory *a, *b, *c;
  };

  int lane = 0;
  int64_t rows = 0;
  std::vector<Run> runs;
  std::shared_ptr<Buffer> ring_slot;  // null if B is read in place
  std::shared_ptr<Buffer> c;

  bool done = false;
  std::exception_ptr error;
};

// One thread at a time may call these.
class Cores {
 public:
  // Each id is a core's number, or Context::kAnyCore.
  explicit Cores(const std::vector<int>& ids);
  ~Cores();

  int count() const { return lanes_.size(); }
  int id(int lane) const { return lanes_[lane].id; }

  // The job starts at the next `wake` or `wait`.
  void submit(Job& job);
  void wake();

  // Throws what the job threw, after which `cancel` is due. Jobs are waited for in order.
  void wait(Job& job);

  // Drops the jobs that have not started, and waits for the others.
  void cancel();

 private:
  static constexpr size_t kThreadsPerCore = 2;

  struct Lane {
    int id;
    std::deque<Job*> queue;
    std::vector<const Job*> started;
    std::mutex core;  // held during a run
    // Later jobs may count on a binding that a failed one never made, so they wait to be cancelled.
    bool failed = false;
    std::condition_variable has_work;
    std::vector<std::thread> threads;

    bool is_ready() const;
  };

  void serve(Lane& lane);
  Job& take(Lane& lane);
  void finish(Lane& lane, Job& job);

  std::mutex mutex_;
  std::condition_variable job_done_;
  std::vector<Lane> lanes_;
  bool stopping_ = false;
};

}  // namespace rknn::npu
