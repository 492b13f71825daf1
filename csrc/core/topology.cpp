#include "core/topology.h"

#include <time.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

namespace rknn {
namespace {

// An A55 or A53 has about 0.4 of its big neighbour's capacity, and two big clusters differ by a few
// hundredths.
constexpr double kLittleCapacity = 0.6;

struct Topology {
  cpu_set_t little{};
  bool has_little = false;
  // OpenMP then gives each thread a mask of its own, and the caller's says nothing of the rest.
  bool openmp_places_threads =
      std::getenv("OMP_PROC_BIND") || std::getenv("OMP_PLACES") || std::getenv("GOMP_CPU_AFFINITY");

  Topology() {
    const char* root = std::getenv("TORCH_RKNN_ROOT");
    const std::string prefix = std::string(root ? root : "") + "/sys/devices/system/cpu/cpu";
    std::vector<int> capacities;
    for (int capacity;
         capacities.size() < CPU_SETSIZE &&
         std::ifstream(prefix + std::to_string(capacities.size()) + "/cpu_capacity") >> capacity;) {
      capacities.push_back(capacity);
    }
    for (size_t cpu = 0; cpu < capacities.size(); ++cpu) {
      if (capacities[cpu] < kLittleCapacity * std::ranges::max(capacities)) CPU_SET(cpu, &little);
    }
    has_little = CPU_COUNT(&little) > 0;
  }
};

// Read at load time, so that no fork can interrupt it.
const Topology topology;

int count_useful_threads() {
  if (topology.openmp_places_threads) return INT_MAX;
  const Cores cores = allowed_cores();
  const int big = CPU_COUNT(&cores.big), little = CPU_COUNT(&cores.little);
  if (big && little) return big;
  // OpenMP wakes all its threads for any parallel region, so a smaller cap than the user's would
  // save nothing, short of having no region.
  return big + little == 1 ? 1 : INT_MAX;
}

}  // namespace

Cores allowed_cores() {
  cpu_set_t mask{};
  sched_getaffinity(0, sizeof mask, &mask);
  Cores cores;
  CPU_AND(&cores.little, &mask, &topology.little);
  CPU_XOR(&cores.big, &mask, &cores.little);
  return cores;
}

int useful_threads() {
  thread_local timespec counted_at{};
  thread_local int count;
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);  // no system call, unlike reading the mask
  if (now.tv_nsec != counted_at.tv_nsec || now.tv_sec != counted_at.tv_sec) {
    counted_at = now;
    count = count_useful_threads();
  }
  return count;
}

bool has_little_cores() { return topology.has_little; }

bool on_little_core() { return topology.has_little && CPU_ISSET(sched_getcpu(), &topology.little); }

OnBigCore::OnBigCore() {
  if (!on_little_core()) return;
  const Cores cores = allowed_cores();
  CPU_OR(&mask_, &cores.big, &cores.little);
  moved_ = CPU_COUNT(&cores.big) > 0 && sched_setaffinity(0, sizeof cores.big, &cores.big) == 0;
}

OnBigCore::~OnBigCore() {
  if (moved_) sched_setaffinity(0, sizeof mask_, &mask_);
}

}  // namespace rknn
