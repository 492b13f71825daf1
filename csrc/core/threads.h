// Parallel work on a borrowed pool: torch's in the extension, plain threads in native tests.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>

#include "core/topology.h"

namespace rknn {

struct ThreadPool {
  using Task = void (*)(const void* context);
  int (*size)();
  // Runs `task` up to `count` times, at least once, in parallel or not, and waits for them all.
  void (*launch)(int count, Task task, const void* context);
};

// Until this is called, all work is serial.
void set_thread_pool(ThreadPool pool);

// How many workers may run: the pool's size, or useful_threads() if that is less. It is 1 inside a
// worker, and in a forked child, whose pool has no threads.
int max_workers();

void run_workers(int count, ThreadPool::Task task, const void* context);

// Runs `worker` on up to `count` threads, on big cores if it may. Workers claim their work from a
// counter, so that a slow core holds nobody up. An exception from any of them is rethrown here.
template <class Worker>
void run_workers(int count, const Worker& worker) {
  if (count <= 1) {
    const OnBigCore placement;
    return worker();
  }
  run_workers(
      count, [](const void* context) { (*static_cast<const Worker*>(context))(); }, &worker);
}

// Runs `lead` on one thread, while the others stay at hand for the workers that it starts. That is
// for many short regions: none pays the pool's barriers, or waits for a thread that has lost its
// core. A helper with nothing to do calls idle(helper, is_needed), where `helper` counts from 1,
// and which must return soon after is_needed() turns true. Its own max_workers() is the leader's.
using IsNeeded = std::function<bool()>;
void run_as_team(const std::function<void()>& lead,
                 const std::function<void(int, const IsNeeded&)>& idle);

// Calls body(begin, end) on pieces of [0, count) that are `grain` long, the last excepted.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  const int64_t pieces = (count + grain - 1) / grain;
  std::atomic<int64_t> next = 0;
  run_workers(pieces > 1 ? std::min<int64_t>(pieces, max_workers()) : 1, [&] {
    for (int64_t begin; (begin = next.fetch_add(grain, std::memory_order_relaxed)) < count;) {
      body(begin, std::min(begin + grain, count));
    }
  });
}

// A grain that gives each worker one piece, of whole `unit`s. Cores that only move memory slow each
// other several times over when their pieces interleave.
inline int64_t even_grain(int64_t count, int64_t unit) {
  return count <= unit ? unit : ((count - 1) / unit / max_workers() + 1) * unit;
}

}  // namespace rknn
