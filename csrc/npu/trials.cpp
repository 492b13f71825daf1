#include "npu/trials.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <memory>
#include <random>

#include "core/threads.h"
#include "cpu/driver.h"
#include "npu/chooser.h"
#include "npu/device.h"

namespace rknn::npu {
namespace {

// The best of three, after a first call that creates contexts and wakes the NPU.
template <class Body>
double seconds_of(Body body) {
  using Clock = std::chrono::steady_clock;
  body();
  Clock::duration best = Clock::duration::max();
  for (int round = 0; round < 3; ++round) {
    const auto start = Clock::now();
    body();
    best = std::min(best, Clock::now() - start);
  }
  return std::chrono::duration<double>(best).count();
}

}  // namespace

KnownAnswer::KnownAnswer(const Type& type, int64_t rows, int cores) {
  const int64_t k = kSegmentK + 45, n = 64 * cores - 3;
  const int lowest = type.b == Encoding::kInt4 ? -8 : -128;
  std::minstd_rand random(rows);
  a_.resize(rows * k);
  b_.resize(n * k);
  for (int8_t& value : a_) value = int(random() % 256) - 128;
  for (int8_t& value : b_) value = int(random() % (-2 * lowest)) + lowest;

  gemm_.m = rows;
  gemm_.weights = {.n = n,
                   .k = k,
                   .data = reinterpret_cast<const uint8_t*>(b_.data()),
                   .tiling = {},
                   .n_stride = k,
                   .k_stride = 1};
  if (type.integer) {
    sums_.resize(rows * n);
    gemm_.input = {a_.data(), DType::kInt8, k};
    gemm_.output = {sums_.data(), DType::kInt32, n};
  } else {
    float_a_.assign(a_.begin(), a_.end());
    float_sums_.resize(rows * n);
    gemm_.input = {float_a_.data(), DType::kFloat32, k};
    gemm_.output = {float_sums_.data(), DType::kFloat32, n};
  }
}

bool KnownAnswer::is_right() const {
  const int64_t n = gemm_.weights.n, k = gemm_.weights.k;
  for (int64_t i = 0; i < gemm_.m * n; ++i) {
    const int8_t *row = &a_[i / n * k], *column = &b_[i % n * k];
    int32_t sum = 0, magnitude = 0;
    for (int64_t depth = 0; depth < k; ++depth) {
      sum += row[depth] * column[depth];
      magnitude += std::abs(row[depth] * column[depth]);
    }
    // Cores differ in the last bits of an fp32 sum.
    const bool right = gemm_.is_integer() ? sums_[i] == sum
                                          : std::abs(float_sums_[i] - sum) <= 0x1p-16 * magnitude;
    if (!right) return false;
  }
  return true;
}

Corrections measure(Device& device, const Gemm& like, const Route& route) {
  // At least 4 MB of weights, which no cache of these chips holds. Values do not affect the time.
  Header header;
  header.encoding = like.weights.encoding;
  header.flags = like.is_integer() ? 0 : Header::kFloatActivations;
  header.rotation = like.prologue.rotation;
  header.k = 2048;
  header.n = (4 << 20) / like.weights.bytes_of(header.k);
  header.tiling = packed_tiling(device.chip(), header.encoding);
  const int64_t bytes = packed_bytes(header);
  std::vector<uint8_t> ordinary(bytes);
  Packed packed = create_packed(header, ordinary.data());
  const auto release = [&](const uint8_t* address) { device.release(address); };
  const std::lock_guard exclusive(device.lock());
  std::unique_ptr<uint8_t, decltype(release)> placed(nullptr, release);
  try {
    if (route.in_place) placed.reset(device.place(packed));
  } catch (const Fault&) {
    // A model has filled the NPU's memory. The ring's timing corrects the estimate nearly as well.
  }
  if (placed) packed = open_packed(placed.get(), bytes);

  const std::vector<float> input(Correction::kManyRows * header.k);
  std::vector<float> output(Correction::kManyRows * header.n);
  const auto ratios = [&](int64_t rows) -> Times {
    const Gemm gemm = linear_gemm(packed, rows, {input.data(), DType::kFloat32, header.k},
                                  {output.data(), DType::kFloat32, header.n});
    const Product product = device.route(gemm);
    const Estimate model =
        estimate({device.chip(), device.core_count(), max_workers()}, gemm, product.route);
    const double cpu = seconds_of([&] { cpu::run({&gemm, 1}); });
    const double npu = seconds_of([&] {
      Progress done;
      device.run({&product, 1}, done);
    });
    return {cpu / model.cpu, npu / model.npu()};
  };
  const auto one = ratios(1), many = ratios(Correction::kManyRows);
  return {{one.cpu, many.cpu}, {one.npu, many.npu}};
}

}  // namespace rknn::npu
