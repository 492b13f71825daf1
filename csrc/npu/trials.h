// Made-up products: one to prove a type right, and one to time a route.
#pragma once

#include <vector>

#include "npu/cost.h"
#include "npu/routes.h"

namespace rknn::npu {

class Device;

// Small, but with two K segments, ragged edges, a slice for each core, and B's extreme values.
class KnownAnswer {
 public:
  static constexpr int kSegmentK = 512;

  KnownAnswer(const Type& type, int64_t rows, int cores);
  KnownAnswer(const KnownAnswer&) = delete;

  const Gemm& gemm() const { return gemm_; }

  // Compares the whole output with sums made by a plain loop.
  bool is_right() const;

 private:
  std::vector<int8_t> a_, b_;
  std::vector<float> float_a_;
  std::vector<int32_t> sums_;
  std::vector<float> float_sums_;
  Gemm gemm_;
};

// Times both engines on weights of the same kind as the product's, which go by the same route.
Corrections measure(Device& device, const Gemm& like, const Route& route);

}  // namespace rknn::npu
