#include "core/threads.h"

#include <pthread.h>

#include <chrono>
#include <exception>

namespace rknn {
namespace {

ThreadPool pool{};
thread_local bool inside_worker = false;

struct Region {
  ThreadPool::Task task;
  const void* context;
  bool has_spare_threads;
  mutable std::atomic<int> places;   // for workers
  mutable std::atomic<int> awaited;  // threads that have yet to arrive
  mutable std::atomic_flag failed{};
  mutable std::exception_ptr error{};
};

// Where threads outnumber places, those already on big cores should take them: one that moved there
// would have to share its core with a spare thread that spins at the pool's barrier.
bool take_place(const Region& region) {
  if (on_little_core()) {
    using Clock = std::chrono::steady_clock;
    const auto deadline = Clock::now() + std::chrono::microseconds(50);  // about a thread's wake-up
    --region.awaited;
    while (region.places > 0 && region.awaited > 0 && Clock::now() < deadline) {
    }
    return region.places-- > 0;
  }
  const bool taken = region.places-- > 0;
  --region.awaited;
  return taken;
}

void work(const void* context) {
  const Region& region = *static_cast<const Region*>(context);
  if (region.has_spare_threads && !take_place(region)) return;
  const OnBigCore placement;
  inside_worker = true;
  try {
    region.task(region.context);
  } catch (...) {
    if (!region.failed.test_and_set()) region.error = std::current_exception();
  }
  inside_worker = false;
  if (region.has_spare_threads) region.places = 0;  // all the work is claimed
}

}  // namespace

void set_thread_pool(ThreadPool new_pool) {
  pool = new_pool;
  // OpenMP waits for ever in a child for the threads that its parent started.
  pthread_atfork(nullptr, nullptr, [] { pool = {}; });
}

int max_workers() {
  return pool.size && !inside_worker ? std::min(pool.size(), useful_threads()) : 1;
}

void run_workers(int count, ThreadPool::Task task, const void* context) {
  if (!pool.launch || inside_worker) return task(context);
  const int threads = has_little_cores() ? std::max(count, pool.size()) : count;
  const Region region{task, context, threads > count, count, threads};
  pool.launch(threads, work, &region);
  if (region.error) std::rethrow_exception(region.error);
}

}  // namespace rknn
