#include "core/threads.h"

#include <pthread.h>

#include <chrono>
#include <exception>
#include <thread>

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

// Spins, as the next region is microseconds away, but lets a thread that shares this core run.
template <class Condition>
void await(const Condition& condition) {
  for (int spins = 1; !condition(); ++spins) {
    if (spins % 4096 == 0) std::this_thread::yield();
  }
}

class Team {
 public:
  explicit Team(int size) : size(size) {}

  void launch(int count, const Region& region) {
    region_ = &region;
    finished_.store(0, std::memory_order_relaxed);
    places_.store(count - 1, std::memory_order_release);
    work(&region);
    const int joined = count - 1 - places_.exchange(0);
    await([&] { return finished_.load(std::memory_order_acquire) == joined; });
  }

  void help(int helper, const std::function<void(int, const IsNeeded&)>& idle) {
    const IsNeeded is_needed = [this] { return places_.load(std::memory_order_relaxed) != 0; };
    for (int places = 0; places != kDismissed;) {
      idle(helper, is_needed);
      await(is_needed);
      places = places_.load();
      if (places <= 0 || !places_.compare_exchange_strong(places, places - 1)) continue;
      work(region_);
      finished_.fetch_add(1, std::memory_order_release);
    }
  }

  void dismiss() { places_ = kDismissed; }

  const int size;

 private:
  static constexpr int kDismissed = -1;
  alignas(64) std::atomic<int> places_ = 0;
  const Region* region_ = nullptr;
  alignas(64) std::atomic<int> finished_ = 0;
};

thread_local Team* team = nullptr;

}  // namespace

void set_thread_pool(ThreadPool new_pool) {
  pool = new_pool;
  // OpenMP waits for ever in a child for the threads that its parent started.
  pthread_atfork(nullptr, nullptr, [] { pool = {}; });
}

int max_workers() {
  if (team && !inside_worker) return team->size;
  return pool.size && !inside_worker ? std::min(pool.size(), useful_threads()) : 1;
}

void run_workers(int count, ThreadPool::Task task, const void* context) {
  if (!pool.launch || inside_worker) return task(context);
  const int threads = has_little_cores() && !team ? std::max(count, pool.size()) : count;
  const Region region{task, context, threads > count, count, threads};
  team ? team->launch(count, region) : pool.launch(threads, work, &region);
  if (region.error) std::rethrow_exception(region.error);
}

void run_as_team(const std::function<void()>& lead,
                 const std::function<void(int, const IsNeeded&)>& idle) {
  Team members(max_workers());
  if (members.size == 1) return lead();
  std::atomic<int> arrivals = 0;
  run_workers(members.size, [&] {
    const int index = arrivals++;
    struct Membership {
      bool leads;
      ~Membership() {
        if (leads) team->dismiss();
        team = nullptr;
      }
    } membership{index == 0};
    team = &members, inside_worker = false;
    membership.leads ? lead() : members.help(index, idle);
  });
}

}  // namespace rknn
