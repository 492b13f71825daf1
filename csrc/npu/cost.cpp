#include "npu/cost.h"

#include <algorithm>
#include <cmath>
#include <string_view>

namespace rknn::npu {
namespace {

// Operations or bytes a second.
struct Rates {
  double core_int8, core_float16, core_stream, npu_stream;
  double cpu_int8, cpu_float, cpu_stream;  // on four cores
  double stage_values;                     // elements of A and C through the prologue and epilogue
};

// The NPU rates of RK3588 and RK3566 come from boards. The rest are guesses from clocks and widths,
// which the measurement on the device corrects.
Rates rates_of(const Chip& chip) {
  if (chip.name == std::string_view("rk3588"))
    return {1700e9, 500e9, 11e9, 26e9, 400e9, 100e9, 23e9, 2e9};
  if (chip.name == std::string_view("rk3576"))
    return {1500e9, 500e9, 11e9, 12e9, 80e9, 50e9, 10e9, 1e9};
  return {300e9, 130e9, 5e9, 5e9, 80e9, 25e9, 5e9, 0.5e9};
}

constexpr double kRunSeconds = 25e-6;
constexpr double kCacheBytesPerSecond = 10e9;  // of a sync or a binding

// Two things that overlap in part. Published NPU timings lie between their maximum and their sum.
double overlapped(double a, double b) { return std::max(a, b) + std::min(a, b) / 2; }

}  // namespace

double Estimate::npu() const {
  // The caches of one tile are seen to while another runs.
  const double busy = runs + arithmetic;
  const double less = std::min(busy, caches), more = std::max(busy, caches);
  return stages + overlapped(more + less / tiles_per_core, staging);
}

Estimate estimate(const Machine& machine, const Gemm& gemm, const Route& route) {
  const Rates rates = rates_of(machine.chip);
  const Weights& source = gemm.weights;
  const Weights b = route.native(source, source.n);
  const int64_t k = b.padded_k(), n = b.padded_n();
  const double source_bytes = source.bytes_of(k * n), b_bytes = b.bytes_of(k * n);
  const double threads = std::min(1.0, double(machine.threads) / Machine::kBigCores);
  const double cpu_stream = rates.cpu_stream * std::sqrt(threads);

  const Split split(gemm, route, machine.cores);
  const int64_t rows = split.chunk_rows(gemm.m), last_rows = (gemm.m - 1) % rows + 1;
  const int64_t all_slots =
      (gemm.m - last_rows) / rows * split.slots(rows) + split.slots(last_rows);
  const double chunks = ceil_div(gemm.m, rows), slots = all_slots / chunks;
  const double busy = std::min<int64_t>(machine.cores, split.slices());
  const double tiles = chunks * split.slices() / busy;
  const double a_bytes = slots * route.type->a_bytes(k);
  const double c_bytes = 4.0 * split.segments() * slots * n;
  const double core_rate = route.type->integer ? rates.core_int8 : rates.core_float16;
  const double cpu_rate =
      can_serve(kInt8Type, gemm) ? rates.cpu_int8 / rows_per_row(kInt8Type, gemm) : rates.cpu_float;

  Estimate time{.padded_rows = all_slots, .tiles_per_core = tiles};
  time.stages = double(gemm.m) * (k + n) / (rates.stage_values * threads);
  time.cpu = time.stages +
             std::max(source_bytes / cpu_stream, 2.0 * gemm.m * k * n / (cpu_rate * threads));
  time.runs = kRunSeconds * tiles * split.segments();
  time.arithmetic =
      chunks * overlapped(b_bytes / std::min(busy * rates.core_stream, rates.npu_stream),
                          2.0 * slots * k * n / (busy * core_rate));
  // A is synced once and bound for each tile. Each tile's C and ring slot are bound and synced.
  const auto bound_and_synced = [&](double bytes) {
    return bytes / split.slices() + work_buffer_bytes(bytes / split.slices());
  };
  const double tile_bytes =
      a_bytes + bound_and_synced(c_bytes) + (route.in_place ? 0 : bound_and_synced(b_bytes));
  time.caches = (chunks * work_buffer_bytes(a_bytes) + tiles * tile_bytes) / kCacheBytesPerSecond;
  time.staging = route.in_place ? 0 : chunks * (source_bytes + b_bytes) / cpu_stream;
  return time;
}

double Correction::at(int64_t rows) const {
  return std::lerp(one_row, many_rows, std::min(1.0, double(rows - 1) / (kManyRows - 1)));
}

}  // namespace rknn::npu
