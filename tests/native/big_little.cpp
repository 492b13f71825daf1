// Where workers run on an RK3588. This program is its own scheduler: it replaces libc's affinity
// calls, so that it has four little cores (0 to 3) and four big ones (4 to 7) on any machine.
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <semaphore>
#include <thread>
#include <vector>

#include "core/base.h"
#include "core/threads.h"

namespace {

constexpr unsigned kLittle = 0x0f, kBig = 0xf0, kAll = 0xff;

thread_local unsigned mask = kAll;
thread_local int core = 0;
thread_local bool worked = false;
std::atomic<int> moves;
std::vector<int> pool_cores;  // where each thread of the pool wakes up, in order of waking
std::counting_semaphore<> settled(0), may_finish(0);

// Before the core reads the topology.
[[gnu::constructor(101)]] void make_up_topology() {
  std::string root = std::filesystem::temp_directory_path() / "topology-XXXXXX";
  setenv("TORCH_RKNN_ROOT", mkdtemp(root.data()), 1);
  for (int cpu = 0; int capacity : {414, 414, 414, 414, 1024, 1024, 1002, 1002}) {
    const std::string folder = root + "/sys/devices/system/cpu/cpu" + std::to_string(cpu++);
    std::filesystem::create_directories(folder);
    std::ofstream(folder + "/cpu_capacity") << capacity << '\n';
  }
}

// Each thread starts once the one before is at work or has left, so that timing decides nothing.
void launch(int count, rknn::ThreadPool::Task task, const void* context) {
  std::vector<std::jthread> threads;
  for (int i = 0; i < count; ++i) {
    threads.emplace_back([=, inherited = mask] {
      mask = inherited;
      core = pool_cores[i];
      task(context);
      RKNN_CHECK(mask == inherited, "a worker's mask was not restored");
      if (!worked) settled.release();
    });
    settled.acquire();
  }
  may_finish.release(count);
}

struct Case {
  const char* name;
  unsigned mask;
  std::vector<int> pool_cores;
  int workers, moves;
  unsigned cores;  // that may do the work
};

void check(const Case& expected) {
  mask = expected.mask;
  pool_cores = expected.pool_cores;
  core = pool_cores[0];
  moves = 0;
  while (may_finish.try_acquire()) {
  }
  const int count = rknn::max_workers();
  std::atomic<int> workers = 0;
  std::atomic<unsigned> cores = 0;
  rknn::run_workers(count, [&] {
    ++workers;
    cores |= 1u << core;
    if (count == 1) return;
    worked = true;
    settled.release();
    may_finish.acquire();
  });
  RKNN_CHECK(workers == expected.workers, expected.name, ": ", workers.load(), " workers");
  RKNN_CHECK(moves == expected.moves, expected.name, ": ", moves.load(), " moves");
  RKNN_CHECK(!(cores & ~expected.cores), expected.name, ": ran on cores ", cores.load());
  RKNN_CHECK(mask == expected.mask, expected.name, ": the caller's mask was not restored");
}

}  // namespace

int sched_getcpu() noexcept { return core; }

int sched_getaffinity(pid_t, size_t bytes, cpu_set_t* set) noexcept {
  std::memset(set, 0, bytes);
  std::memcpy(set, &mask, sizeof mask);
  return 0;
}

int sched_setaffinity(pid_t, size_t, const cpu_set_t* set) noexcept {
  std::memcpy(&mask, set, sizeof mask);
  if (!(mask >> core & 1)) {
    core = std::countr_zero(mask);
    ++moves;
  }
  return 0;
}

int main() {
  std::filesystem::remove_all(std::getenv("TORCH_RKNN_ROOT"));
  rknn::set_thread_pool({[] { return int(pool_cores.size()); }, launch});
  const Case cases[] = {
      {"a thread on every core", kAll, {4, 5, 6, 7, 0, 1, 2, 3}, 4, 0, kBig},
      {"big cores that wake late", kAll, {0, 4, 5, 6, 7, 1, 2, 3}, 4, 1, kBig},
      {"four threads, two astray", kAll, {0, 1, 6, 7}, 4, 2, kBig},
      {"two threads", kAll, {4, 5}, 2, 0, kBig},
      {"one thread, astray", kAll, {2}, 1, 1, kBig},
      {"two big cores allowed", 0xc3, {6, 0, 1, 7}, 2, 1, 0xc0},
      {"only little cores allowed", kLittle, {0, 1, 2, 3}, 4, 0, kLittle},
      {"four threads on one core", 0x01, {0, 0, 0, 0}, 1, 0, 0x01},
  };
  for (const Case& one : cases) std::jthread(check, one);  // a new thread has no cached count
  std::printf("%zu passed, 0 failed\n", std::size(cases));
}
