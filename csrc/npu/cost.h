// The time that a product takes on each engine, from figures that owners of boards have published.
#pragma once

#include "npu/routes.h"

namespace rknn::npu {

// Times are in seconds.
struct Estimate {
  int64_t padded_rows = 0;  // that the NPU computes, over all chunks
  double tiles_per_core = 1;
  double cpu = 0;  // the whole product on the CPU engine

  // The NPU engine's terms: on the busiest core's threads,
  double runs = 0, arithmetic = 0, caches = 0;
  // and on the host.
  double stages = 0, staging = 0;

  double npu() const;
};

struct Machine {
  static constexpr int kBigCores = 4;  // the CPU cores that count, on every chip

  const Chip& chip;
  int cores = chip.cores;
  int threads = kBigCores;
};

Estimate estimate(const Machine& machine, const Gemm& gemm, const Route& route);

// Measured time over estimated time, at one row and at kManyRows.
struct Correction {
  static constexpr int64_t kManyRows = 64;

  double one_row = 1, many_rows = 1;

  double at(int64_t rows) const;
};

struct Corrections {
  Correction cpu, npu;
};

}  // namespace rknn::npu
