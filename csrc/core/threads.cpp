#include "core/threads.h"

#include <pthread.h>

#include <exception>

namespace rknn {
namespace {

ThreadPool pool{};
thread_local bool inside_worker = false;

struct Region {
  ThreadPool::Task task;
  const void* context;
  mutable std::atomic_flag failed{};
  mutable std::exception_ptr error{};
};

void work(const void* context) {
  const Region& region = *static_cast<const Region*>(context);
  inside_worker = true;
  try {
    region.task(region.context);
  } catch (...) {
    if (!region.failed.test_and_set()) region.error = std::current_exception();
  }
  inside_worker = false;
}

}  // namespace

void set_thread_pool(ThreadPool new_pool) {
  pool = new_pool;
  // OpenMP waits for ever in a child for the threads that its parent started.
  pthread_atfork(nullptr, nullptr, [] { pool = {}; });
}

int max_workers() { return pool.size && !inside_worker ? pool.size() : 1; }

void run_workers(int count, ThreadPool::Task task, const void* context) {
  if (!pool.launch || inside_worker) return task(context);
  const Region region{task, context};
  pool.launch(count, work, &region);
  if (region.error) std::rethrow_exception(region.error);
}

}  // namespace rknn
