#include "npu/chooser.h"

namespace rknn::npu {

Verdict Chooser::decide(const Settings& settings, int64_t rows, const Times& times) {
  // A tie, which is usual at one row, goes to the CPU: it needs no lock and no wake-up.
  constexpr double kMargin = 0.9;
  if (settings.device == Settings::kCpu) return {false, "the device is set to cpu"};
  if (settings.device == Settings::kNpu) return {true, "the device is set to npu"};
  if (settings.min_rows > rows) return {false, "fewer rows than min_rows"};
  if (settings.min_rows > 0) return {true, "at least min_rows rows"};
  if (times.npu < kMargin * times.cpu) return {true, "the NPU is faster at this size"};
  return {false, "the CPU is as fast at this size"};
}

Times Chooser::times(const Machine& machine, const Gemm& gemm, const Route& route) const {
  const Estimate model = estimate(machine, gemm, route);
  const auto found = corrections_.find(kind_of(gemm, route));
  const Corrections by = found == corrections_.end() ? Corrections{} : found->second;
  return {model.cpu * by.cpu.at(gemm.m), model.npu() * by.npu.at(gemm.m)};
}

Forecast Chooser::forecast(const Machine& machine, const Gemm& gemm,
                           const Settings& settings) const {
  if (is_empty(gemm)) return {{false, "the product is empty"}};
  if (const char* reason = obstacle(gemm)) return {{false, reason}};
  const Route route = documented_route(machine.chip, gemm);
  const Times both = times(machine, gemm, route);
  return {decide(settings, gemm.m, both), route, estimate(machine, gemm, route), both};
}

bool Chooser::has_measured(const Gemm& gemm, const Route& route) const {
  return corrections_.contains(kind_of(gemm, route));
}

void Chooser::learn(const Gemm& gemm, const Route& route, const Corrections& corrections) {
  corrections_[kind_of(gemm, route)] = corrections;
}

}  // namespace rknn::npu
