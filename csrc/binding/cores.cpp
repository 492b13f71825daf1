// Reports the big and little cores.
#include "binding/control.h"
#include "core/topology.h"

namespace rknn::binding {
namespace {

std::string listed(const cpu_set_t& cores) {
  std::string numbers;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &cores)) numbers += (numbers.empty() ? "" : ", ") + std::to_string(cpu);
  }
  return '[' + numbers + ']';
}

}  // namespace

RKNN_CONTROL(big_cores) { return listed(allowed_cores().big); }
RKNN_CONTROL(little_cores) { return listed(allowed_cores().little); }

}  // namespace rknn::binding
