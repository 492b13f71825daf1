#include "cpu/product.h"

#include <cstring>

#include "cpu/blocks.h"

namespace rknn::cpu {
namespace {

constexpr int64_t kMaxRows = 264;            // building a panel costs about as much as four rows
constexpr int64_t kPreparedBytes = 4 << 20;  // fewer rows are taken at once where K is long
constexpr int64_t kStreamBytes = 64 << 10;   // of weights, for a task that only streams them
constexpr int64_t kPanelColumns = 128;       // their sums and a piece of the rows share L2

const Reader* reader_for(const Arithmetic& arithmetic, const Weights& weights) {
  if (!weights.is_packed() && weights.k_stride != 1) return nullptr;
  if (weights.encoding == Encoding::kStepped4) return &arithmetic.stepped;
  return weights.encoding == Encoding::kFloat16 ? &arithmetic.float16 : &arithmetic.int8;
}

}  // namespace

Product::Product(const Gemm& gemm, int64_t row, int64_t rows)
    : gemm_(&gemm), kernels_(&active<Kernels>()), row_(row), rows_(rows) {
  arithmetic_ = gemm.is_integer() ? &kernels_->integer : &kernels_->floating;
  reader_ = reader_for(*arithmetic_, gemm.weights);
  const bool direct = reader_ && rows <= reader_->direct.max_rows && !gemm.groups.scales;
  kernel_ = direct ? &reader_->direct : &arithmetic_->panel;
  tiles_ = ceil_div(rows, kernel_->tile_rows);

  // What is read again must stay in L1: the panel, or else the weights and one tile of rows.
  const int64_t input_bytes = size_of(kernel_->input), k = gemm.weights.padded_k();
  int64_t depth_bytes = kBlockN * input_bytes;
  if (direct) depth_bytes = std::max(gemm.weights.bytes_of(kBlockN), first_row(1) * input_bytes);
  // Panels from columns are built side by side, and few rows do not pay for a trip to L2.
  if (!reader_ && tiles_ == 1) depth_bytes *= 8;
  const int64_t most = std::max<int64_t>(1, kernels_->panel_bytes / depth_bytes / kGroupK);
  const int64_t groups = std::max<int64_t>(1, k / kGroupK);
  max_groups_ = ceil_div(groups, ceil_div(groups, most));

  stats_ = rows * k * input_bytes;
  starts_ = stats_ + rows * sizeof(RowStats);
  group_offsets_ = starts_ + rows * sizeof(uint32_t);
  bytes_ = round_up(group_offsets_ + (kernel_->offset_groups ? rows * groups * 4 : 0), 64);
}

int64_t Product::max_rows(const Gemm& gemm) {
  const int64_t row_bytes = (gemm.weights.k + 1) * (gemm.is_integer() ? 1 : 4);
  return std::clamp(kPreparedBytes / row_bytes, kMaxRows / 2, kMaxRows);
}

int64_t Product::best_columns() const {
  if (!reader_) return tiles_ == 1 ? 1024 : 2 * kPanelColumns;
  if (tiles_ > 2) return kPanelColumns;
  const int64_t channel_bytes = gemm_->weights.bytes_of(gemm_->weights.padded_k()) + 64;
  return round_up(ceil_div(kStreamBytes, channel_bytes), kBlockN);
}

void Product::prepare(uint8_t* prepared, int64_t tile) const {
  const int64_t first = first_row(tile), rows = first_row(tile + 1) - first;
  const int64_t k = gemm_->weights.padded_k(), groups = k / kGroupK;
  const Cells cells{prepared + first * k * size_of(kernel_->input), kernel_->input, kGroupK, rows};
  auto* stats = reinterpret_cast<RowStats*>(prepared + stats_) + first;
  auto* starts = reinterpret_cast<uint32_t*>(prepared + starts_) + first;
  const Stages& stages = active<Stages>();
  for (int64_t slot = 0; slot < rows; ++slot) {
    stats[slot] = stages.prologue(*gemm_, row_ + first + slot, cells, slot);
    starts[slot] = -uint32_t(kernel_->weight_offset) * uint32_t(stats[slot].sum);
    if (!kernel_->offset_groups) continue;
    kernel_->offset_groups(
        static_cast<int8_t*>(cells.data) + slot * kGroupK, groups, rows,
        reinterpret_cast<int32_t*>(prepared + group_offsets_) + first * groups + slot);
  }
}

int64_t Product::groups_at(int64_t depth) const {
  return std::min(max_groups_, (stretch_end(gemm_->weights, depth) - depth) / kGroupK);
}

// The bytes to prefetch for a piece. A block's stretch is contiguous, so its pieces stand for equal
// parts of it, whichever way its channels are ordered.
std::span<const uint8_t> Product::stored(int64_t column, int64_t depth) const {
  const Weights& weights = gemm_->weights;
  if (column >= weights.n || depth >= weights.padded_k()) return {};
  const size_t bytes = weights.bytes_of(kBlockN * kGroupK * groups_at(depth));
  if (weights.is_packed()) {
    const int64_t within =
        weights.encoding == Encoding::kStepped4 ? 0 : depth % weights.tiling.segment_k;
    return {locate(weights, column, depth - within).data + weights.bytes_of(kBlockN * within),
            bytes};
  }
  if (weights.n_stride != weights.k || column + kBlockN > weights.n) return {};
  return {weights.data + weights.bytes_of(column * weights.k + kBlockN * depth), bytes};
}

void Product::multiply(const uint8_t* prepared, const Piece& piece, const Block& weights,
                       std::span<const uint8_t> ahead, uint32_t* sums, int64_t sums_stride) const {
  const int64_t k = gemm_->weights.padded_k(), input_bytes = size_of(kernel_->input);
  const int64_t few = rows_ / tiles_, longer = rows_ % tiles_;
  const auto* starts = reinterpret_cast<const uint32_t*>(prepared + starts_);
  const auto* group_offsets = reinterpret_cast<const int32_t*>(prepared + group_offsets_);
  Tile tile{nullptr,
            nullptr,
            weights,
            piece.groups,
            nullptr,
            nullptr,
            sums_stride,
            ahead.empty() ? prepared : ahead.data(),
            int64_t(ahead.size()) / tiles_};
  for (int64_t index = 0, first = 0; index < tiles_; ++index) {
    const int64_t rows = few + (index < longer), offset = first * k + piece.depth * rows;
    tile.input = prepared + offset * input_bytes;
    if (kernel_->offset_groups) tile.group_offsets = group_offsets + offset / kGroupK;
    tile.starts = piece.depth ? nullptr : starts + first;
    tile.sums = sums + first * sums_stride + piece.column;
    kernel_->run[rows - 1](tile);
    tile.ahead += tile.ahead_bytes;
    first += rows;
  }
}

void Product::compute(const uint8_t* prepared, int64_t column, int64_t columns) const {
  thread_local struct {
    Scratch sums, panels, spare;
  } scratch;
  const Weights& weights = gemm_->weights;
  const int64_t k = weights.padded_k(), width = round_up(columns, kBlockN);
  const int64_t stride = width + 16;  // rows a power of two apart would share few cache sets
  uint32_t* sums = scratch.sums.get<uint32_t>(rows_ * stride);
  if (k == 0) std::memset(sums, 0, rows_ * stride * sizeof(uint32_t));

  const bool direct = kernel_ != &arithmetic_->panel;
  const int64_t group_bytes = kGroupK * kBlockN * size_of(kernel_->input);
  uint8_t* panels = direct ? nullptr
                           : scratch.panels.get<uint8_t>(max_groups_ * group_bytes *
                                                         (reader_ ? 1 : width / kBlockN));
  const auto run = [&](const Piece& piece, std::span<const uint8_t> ahead) {
    Block block{panels};
    uint8_t* panel = panels;
    if (reader_) {
      block = readable(*kernels_, weights, column + piece.column, piece.depth, piece.groups,
                       scratch.spare);
      if (direct) return multiply(prepared, piece, block, ahead, sums, stride);
      reader_->build_panel(block, piece.groups, panel);
    } else {
      panel += piece.column / kBlockN * piece.groups * group_bytes;
    }
    if (gemm_->groups.scales) {
      kernels_->scale_panel(*gemm_, column + piece.column, piece.depth, piece.groups,
                            reinterpret_cast<float*>(panel));
    }
    multiply(prepared, piece, {panel}, ahead, sums, stride);
  };

  if (reader_ && tiles_ <= 2) {
    // Few rows: the weights are the cost, so they are read in the order in which they lie.
    for (int64_t block = 0; block < width; block += kBlockN) {
      for (int64_t depth = 0, next; depth < k; depth = next) {
        const int64_t groups = groups_at(depth);
        next = depth + groups * kGroupK;
        run({block, depth, groups},
            next < k ? stored(column + block, next) : stored(column + block + kBlockN, 0));
      }
    }
  } else {
    // Many rows: one piece of them stays in L2 while it meets every block.
    for (int64_t depth = 0, next; depth < k; depth = next) {
      const int64_t groups = groups_at(depth);
      next = depth + groups * kGroupK;
      if (!reader_)
        arithmetic_->build_panels_from_columns(weights, column, width / kBlockN, depth, groups,
                                               panels);
      for (int64_t block = 0; block < width; block += kBlockN) {
        const bool last = block + kBlockN == width;
        const auto ahead = !reader_   ? std::span<const uint8_t>()
                           : !last    ? stored(column + block + kBlockN, depth)
                           : next < k ? stored(column, next)
                                      : stored(column + width, 0);
        run({block, depth, groups}, ahead);
      }
    }
  }
  const void* part = sums;
  active<Stages>().epilogue(*gemm_, {row_, rows_, column, columns}, {&part, 1, stride},
                            reinterpret_cast<const RowStats*>(prepared + stats_));
}

}  // namespace rknn::cpu
