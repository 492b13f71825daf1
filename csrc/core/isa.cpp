#include "core/isa.h"

#include <atomic>
#include <cstdlib>
#include <string>

#if defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

#include "core/base.h"

namespace rknn {
namespace {

Isa find_isa(std::string_view name) {
  std::string names;
  for (Isa isa : supported_isas()) {
    if (name == isa_name(isa)) return isa;
    names += (names.empty() ? "" : ", ") + std::string(isa_name(isa));
  }
  fail("expected a kernel set (TORCH_RKNN_ISA) that this CPU can run: ", names, "; got '", name,
       "'");
}

std::atomic<Isa>& selected() {
  static std::atomic<Isa> isa = [] {
    const char* forced = std::getenv("TORCH_RKNN_ISA");
    return forced && *forced ? find_isa(forced) : supported_isas().back();
  }();
  return isa;
}

}  // namespace

const char* isa_name(Isa isa) {
  constexpr const char* kNames[] = {"portable", "avx2", "avx512vnni", "neon", "neon-dot"};
  return kNames[static_cast<int>(isa)];
}

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas{Isa::kPortable};
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every CPU with AVX2 and FMA has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) isas.push_back(Isa::kAvx2);
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    isas.push_back(Isa::kAvx512Vnni);
  }
#elif defined(__aarch64__)
  isas.push_back(Isa::kNeon);
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) isas.push_back(Isa::kNeonDot);
#endif
  return isas;
}

Isa active_isa() { return selected().load(std::memory_order_relaxed); }

void select_isa(std::string_view name) { selected() = find_isa(name); }

}  // namespace rknn
