// The rule by which `auto` picks an engine.
#pragma once

#include <map>
#include <tuple>

#include "npu/cost.h"
#include "npu/settings.h"

namespace rknn::npu {

// The reason is text that lasts as long as the process.
struct Verdict {
  bool npu;
  const char* reason;
};

struct Times {
  double cpu = 0, npu = 0;

  void operator+=(const Times& more) { cpu += more.cpu, npu += more.npu; }
};

// What a product would meet, found without a device.
struct Forecast {
  Verdict verdict;
  Route route{};  // no type if there is none
  Estimate terms{};
  Times times{};
};

class Chooser {
 public:
  static bool is_empty(const Gemm& gemm) { return !gemm.m || !gemm.weights.n || !gemm.weights.k; }

  // `rows` is the most in any product of the call. `times` counts only if the settings leave it to.
  static Verdict decide(const Settings& settings, int64_t rows, const Times& times);
  static bool needs_times(const Settings& settings) {
    return settings.device == Settings::kAuto && settings.min_rows == 0;
  }

  // Corrected, if the route has been measured.
  Times times(const Machine& machine, const Gemm& gemm, const Route& route) const;

  Forecast forecast(const Machine& machine, const Gemm& gemm, const Settings& settings) const;

  bool has_measured(const Gemm& gemm, const Route& route) const;
  void learn(const Gemm& gemm, const Route& route, const Corrections& corrections);

 private:
  using Kind = std::tuple<const Type*, bool, Encoding, bool, bool>;
  static Kind kind_of(const Gemm& gemm, const Route& route) {
    return {route.type, route.in_place, gemm.weights.encoding, gemm.is_integer(),
            gemm.takes_digits()};
  }

  std::map<Kind, Corrections> corrections_;
};

}  // namespace rknn::npu
