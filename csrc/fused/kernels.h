// The serial, vectorised parts of fused/operators.h: `active<LineKernels>()` and so on.
#pragma once

#include "core/isa.h"
#include "fused/operators.h"

namespace rknn::fused {

struct LineKernels {
  void (*map)(Function function, Line out, Line a, Line b, int64_t width);
  void (*normalize)(Norm norm, const std::array<Line, 4>& lines, float epsilon, int64_t width);
  void (*rotate)(const std::array<Line, 4>& lines, int64_t width);

  template <Isa>
  static const LineKernels& of();
};

// The keys that a query can see lie in [begin, end). If `plain`, it sees them all, with no bias.
struct Visible {
  int64_t begin, end;
  bool plain;
};
Visible visible_keys(const Attention& attention, int64_t batch, int64_t head, int64_t query);

// The queries that share one key head.
struct HeadGroup {
  const Attention& attention;
  int64_t batch, key_head;

  int64_t query(int64_t row) const { return row / attention.group(); }
  int64_t head(int64_t row) const { return key_head * attention.group() + row % attention.group(); }
  Line line(const Operand& operand, int64_t row) const {
    return operand.line(batch, head(row), query(row));
  }
};

// Up to kFewRows rows leave lanes empty if each takes one, so they are split by key instead.
constexpr int64_t kFewRows = 8;
constexpr int64_t kChunkKeys = 256;

// One row's softmax over one chunk: the weighted values, padded, then the top score and the total.
constexpr int64_t partial_floats(int64_t width) { return round_up(width, 16) + 16; }

struct AttentionKernels {
  int64_t block_rows;
  // Writes the output of up to `block_rows` rows.
  void (*attend_block)(const HeadGroup& group, int64_t first_row, int64_t rows);
  // Writes one partial for each row, over up to kChunkKeys keys.
  void (*attend_chunk)(const HeadGroup& group, int64_t first_key, int64_t keys, float* partials);
  // Writes the output from the partials of consecutive chunks.
  void (*merge_chunks)(const HeadGroup& group, const float* partials, int64_t chunks);

  template <Isa>
  static const AttentionKernels& of();
};

}  // namespace rknn::fused
