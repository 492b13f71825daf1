#include "npu/routes.h"

#include <algorithm>
#include <bit>

#include "cpu/kernels.h"

namespace rknn::npu {
namespace {

constexpr int64_t kMaxColumns = 4096;  // Rockchip's documented limit for one context
constexpr int64_t kMaxK = 131072;      // so that a row of A and a block of B fit their buffers
constexpr int64_t kMaxABytes = 8 << 20;
constexpr int64_t kMaxCBytes = 4 << 20;
constexpr int64_t kRingSlotBytes = 2 << 20;
// A core gets a second tile, so that the host has work while it runs, once the work that this hides
// outweighs the 25 us that a run costs.
constexpr int64_t kOverlapColumns = 1024;
constexpr int64_t kOverlapRingBytes = 512 << 10;

}  // namespace

int64_t rows_per_row(const Type& type, const Gemm& gemm) {
  return type.integer && !gemm.is_integer() ? cpu::kDigits : 1;
}

bool can_serve(const Type& type, const Gemm& gemm) {
  const Encoding source = gemm.weights.encoding;
  if (type.integer != gemm.is_integer()) return &type == &kInt8Type && gemm.takes_digits();
  if (type.b == Encoding::kInt4) return source == Encoding::kInt4;
  return type.b == Encoding::kFloat16 || source != Encoding::kFloat16;
}

const char* obstacle(const Gemm& gemm) {
  if (gemm.groups.scales) return "the NPU has no exact type for scales that change along K";
  if (gemm.weights.k > kMaxK) return "the NPU engine takes K up to 131072";
  return nullptr;
}

Layout documented_layout(const Chip& chip, const Type& type) {
  return {(type.integer ? chip.int8 : chip.float16).a_cell, packed_tiling(chip, type.b)};
}

Route documented_route(const Chip& chip, const Gemm& gemm) {
  const Type& type = *std::ranges::find_if(
      kTypes, [&](const Type& type) { return type.is_on(chip) && can_serve(type, gemm); });
  return {&type, documented_layout(chip, type),
          gemm.weights.is_packed() && gemm.weights.encoding == type.b};
}

std::string describe(const Type& type, bool in_place, Encoding source) {
  const char* converted = type.b == Encoding::kFloat16 ? ", widened" : ", expanded";
  return std::string(type.name) + (in_place           ? ", in place"
                                   : source == type.b ? ", copied"
                                                      : converted);
}

int64_t padded_rows(int64_t rows) { return *std::ranges::lower_bound(kRowCounts, rows); }

int64_t work_buffer_bytes(int64_t bytes) {
  constexpr int64_t kPage = 4096, kCheapToSync = 128 << 10;
  const int64_t power = std::bit_ceil<uint64_t>(std::max(bytes, kPage));
  return power > kCheapToSync && bytes <= power / 4 * 3 ? power / 4 * 3 : power;
}

Split::Split(const Gemm& gemm, const Route& route, int cores, int64_t max_rows) {
  const Weights b = route.native(gemm.weights, gemm.weights.n);
  const int64_t k = b.padded_k();
  block_n_ = route.native(b, 1).padded_n();
  blocks_ = b.padded_n() / block_n_;
  segments_ = ceil_div(k, b.tiling.segment_k);

  // The slices depend on the weights alone, so that each context keeps its B for any M.
  const int64_t block_bytes = b.bytes_of(block_n_ * k), share = ceil_div(blocks_, cores);
  int64_t max_blocks = kMaxColumns / block_n_;
  if (!route.in_place)
    max_blocks = std::clamp<int64_t>(kRingSlotBytes / block_bytes, 1, max_blocks);
  const bool overlap = share * block_n_ > kOverlapColumns ||
                       (!route.in_place && share * block_bytes > kOverlapRingBytes);
  slices_ = std::min(blocks_, cores * std::max<int64_t>(ceil_div(share, max_blocks), 1 + overlap));

  const int64_t c_row_bytes = 4 * segments_ * ceil_div(blocks_, slices_) * block_n_;
  const int64_t fit =
      std::min({max_rows, kMaxABytes / route.type->a_bytes(k), kMaxCBytes / c_row_bytes});
  digits_ = rows_per_row(*route.type, gemm);
  max_rows_ = ceil_div(*(std::ranges::upper_bound(kRowCounts, fit) - 1), digits_);
}

int64_t Split::chunk_rows(int64_t m) const {
  // Each chunk streams all of B again, so the fewest chunks win, and even ones pad least.
  const int64_t even = ceil_div(m, ceil_div(m, max_rows_));
  return std::min(m, slots(even) / digits_);
}

}  // namespace rknn::npu
