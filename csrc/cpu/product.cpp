#include "cpu/product.h"

#include <cstring>

#include "cpu/blocks.h"

namespace rknn::cpu {
namespace {

constexpr int64_t kFewRows = 32;             // up to here, reading the weights is much of the cost
constexpr int64_t kMaxRows = 264;            // building a panel costs about as much as four rows
constexpr int64_t kPreparedBytes = 4 << 20;  // fewer rows are taken at once where K is long
constexpr int64_t kNarrowBytes = 384 << 10;
constexpr int64_t kTaskBytes = 128 << 10;  // of weights, for a task that only streams them
constexpr int64_t kPanelColumns = 128;     // their sums and a piece of the rows share L2

const Reader* reader_for(const Arithmetic& arithmetic, const Weights& weights) {
  if (!weights.is_packed() && weights.k_stride != 1) return nullptr;
  if (weights.encoding == Encoding::kStepped4) return &arithmetic.stepped;
  return weights.encoding == Encoding::kFloat16 ? &arithmetic.float16 : &arithmetic.int8;
}

int64_t digits_of(const Gemm& gemm) { return gemm.takes_digits() ? kDigits : 1; }

}  // namespace

Product::Product(const Gemm& gemm, int64_t row, int64_t rows)
    : gemm_(&gemm),
      kernels_(&active<Kernels>()),
      digits_(digits_of(gemm)),
      row_(row),
      rows_(rows * digits_) {
  arithmetic_ = gemm.is_integer() || digits_ > 1 ? &kernels_->integer : &kernels_->floating;
  reader_ = reader_for(*arithmetic_, gemm.weights);
  // Horizontal sums, which only stepped weights do without, need a long K to pay for them.
  const bool short_k = gemm.weights.encoding != Encoding::kStepped4 &&
                       rows_ > std::max<int64_t>(4, gemm.weights.k / 16);
  const bool direct =
      reader_ && rows_ <= reader_->direct.max_rows && !short_k && !gemm.groups.scales;
  kernel_ = direct ? &reader_->direct : &arithmetic_->panel;
  tiles_ = ceil_div(rows_, kernel_->tile_rows);
  tile_rows_ = rows_ / tiles_, longer_tiles_ = rows_ % tiles_;

  const int64_t input_bytes = size_of(kernel_->input), k = gemm.weights.padded_k();
  int64_t depth_bytes = direct ? gemm.weights.bytes_of(kBlockN) : kBlockN * input_bytes;
  const int64_t budget =
      direct && rows_ <= kFewRows ? kernels_->stream_bytes : kernels_->panel_bytes;
  // Panels from columns are built side by side, and few rows do not pay for a trip to L2.
  if (!reader_ && tiles_ == 1) depth_bytes *= 4;
  const int64_t groups = std::max<int64_t>(1, k / kGroupK);
  // Pieces would only break the stream, which costs fp16 a tenth on a Zen 4.
  const bool uncut = kernels_->streams_one_row && direct && rows_ == 1 &&
                     gemm.weights.is_packed() && gemm.weights.encoding != Encoding::kStepped4;
  const int64_t most = uncut ? groups : std::max<int64_t>(1, budget / depth_bytes / kGroupK);
  max_groups_ = ceil_div(groups, ceil_div(groups, most));

  stats_ = rows_ * k * input_bytes;
  starts_ = stats_ + rows * sizeof(RowStats);
  group_offsets_ = starts_ + rows_ * sizeof(uint32_t);
  bytes_ = round_up(group_offsets_ + (kernel_->offset_groups ? rows_ * groups * 4 : 0), 64);
}

int64_t Product::max_rows(const Gemm& gemm) {
  const int64_t row_bytes =
      (gemm.weights.k + 1) * (gemm.is_integer() || digits_of(gemm) > 1 ? 1 : 4);
  // Rows that meet only one task's columns should still be in L2 when they do.
  const int64_t rows = is_narrow(gemm)
                           ? std::clamp(kNarrowBytes / row_bytes, kFewRows, kMaxRows)
                           : std::clamp(kPreparedBytes / row_bytes, kMaxRows / 2, kMaxRows);
  return rows / digits_of(gemm);
}

bool Product::is_narrow(const Gemm& gemm) { return gemm.weights.n <= kPanelColumns; }

int64_t Product::best_columns() const {
  if (!reader_) return tiles_ == 1 ? 1024 : 2 * kPanelColumns;
  if (rows_ > kFewRows) return kPanelColumns;
  const int64_t channel_bytes = gemm_->weights.bytes_of(gemm_->weights.padded_k()) + 64;
  return round_up(ceil_div(kTaskBytes, channel_bytes), kBlockN);
}

void Product::prepare(uint8_t* prepared, int64_t tile) const {
  const int64_t first = first_row(tile), rows = first_row(tile + 1) - first;
  const int64_t k = gemm_->weights.padded_k(), groups = k / kGroupK;
  Cells cells{prepared + first * k * size_of(kernel_->input), kernel_->input, kGroupK, rows};
  auto* stats = reinterpret_cast<RowStats*>(prepared + stats_);
  auto* starts = reinterpret_cast<uint32_t*>(prepared + starts_) + first;
  const Stages& stages = active<Stages>();
  for (int64_t slot = 0; slot < rows; ++slot) {
    const int64_t row = (first + slot) / digits_;
    cells.digit = (first + slot) % digits_;
    const RowStats found = stages.prologue(*gemm_, row_ + row, cells, slot);
    if (cells.digit == 0) stats[row] = found;
    starts[slot] = -uint32_t(kernel_->weight_offset) * uint32_t(found.sum);
    if (!kernel_->offset_groups) continue;
    kernel_->offset_groups(
        static_cast<int8_t*>(cells.data) + slot * kGroupK, groups, rows,
        reinterpret_cast<int32_t*>(prepared + group_offsets_) + first * groups + slot);
  }
}

int64_t Product::groups_at(int64_t depth) const {
  return std::min(max_groups_, (stretch_end(gemm_->weights, depth) - depth) / kGroupK);
}

Ahead Product::stored(int64_t column, int64_t depth) const {
  const Weights& weights = gemm_->weights;
  if (!reader_ || column >= weights.n) return {};
  const int64_t half = weights.bytes_of(kBlockN / 2 * kGroupK * groups_at(depth));
  if (weights.is_packed()) {
    const Block block = locate(weights, column, depth);
    const bool split = !block.steps && weights.tiling.n < kBlockN;
    return {{block.data, block.data + (split ? block.octets[2] : half)}, half};
  }
  // A dense block's 32 rows are one stretch, and each piece stands for its share of that.
  if (weights.n_stride != weights.k || column + kBlockN > weights.n) return {};
  const uint8_t* data = weights.data + weights.bytes_of(column * weights.k + kBlockN * depth);
  return {{data, data + half}, half};
}

void Product::multiply(const uint8_t* prepared, const Piece& piece, const Block& weights,
                       const Ahead& ahead, uint32_t* sums, int64_t sums_stride) const {
  const int64_t k = gemm_->weights.padded_k(), input_bytes = size_of(kernel_->input);

  const auto* starts = reinterpret_cast<const uint32_t*>(prepared + starts_);
  const auto* group_offsets = reinterpret_cast<const int32_t*>(prepared + group_offsets_);
  Tile tile{nullptr, nullptr, weights, piece.groups, nullptr, nullptr, sums_stride, ahead};
  if (tiles_ > 1) tile.ahead.bytes /= tiles_;
  if (!ahead.bytes) tile.ahead = {{prepared, prepared}};  // a null address would cost a page walk
  for (int64_t index = 0, first = 0; index < tiles_; ++index) {
    const int64_t rows = tile_rows_ + (index < longer_tiles_),
                  offset = first * k + piece.depth * rows;
    tile.input = prepared + offset * input_bytes;
    if (kernel_->offset_groups) tile.group_offsets = group_offsets + offset / kGroupK;
    tile.starts = piece.depth ? nullptr : starts + first;
    tile.sums = sums + first * sums_stride + piece.column;
    kernel_->run[rows - 1](tile);
    for (const uint8_t*& run : tile.ahead.runs) run += tile.ahead.bytes;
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
  const auto run = [&](const Piece& piece, const Ahead& ahead) {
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

  if (reader_ && rows_ <= kFewRows) {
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
        const auto ahead = !last      ? stored(column + block + kBlockN, depth)
                           : next < k ? stored(column, next)
                                      : stored(column + width, 0);
        run({block, depth, groups}, ahead);
      }
    }
  }
  for (int64_t row = 0; digits_ > 1 && row < rows_; row += digits_)
    kernels_->join_digits(sums + row * stride, stride, width);
  const void* part = sums;
  active<Stages>().epilogue(*gemm_, {row_, rows_ / digits_, column, columns},
                            {&part, 1, stride * digits_},
                            reinterpret_cast<const RowStats*>(prepared + stats_));
}

}  // namespace rknn::cpu
