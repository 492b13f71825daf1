// What a kernel set gives the driver: `active<Kernels>()`. A kernel owns no memory or threads, sees
// no edges, and multiplies a few rows by one block of 32 channels, over part of K.
#pragma once

#include <cstdint>

#include "core/gemm.h"
#include "core/isa.h"

namespace rknn::cpu {

// 32 channels, from some K on. Strides are in bytes.
//   int8 and fp16: channel c at depth k is at
//     data + octets[c / 8] + c % 8 * channel + k / 32 * group + k / 16 % 2 * half + k % 16 values.
//   Stepped weights: `data` and `steps`, as format.h draws them.
//   A panel: `data` alone, [K / values in a word][32 channels] words of 4 bytes.
struct Block {
  const uint8_t* data = nullptr;
  const int8_t* steps = nullptr;
  int64_t channel = 0, group = 0, half = 0;
  int64_t octets[kBlockN / 8] = {};
};

// Memory that the driver needs next: two runs of `bytes`, as tiles of 16 channels make of a block.
// A kernel spreads its prefetches over its own run.
struct Ahead {
  const uint8_t* runs[2] = {};
  int64_t bytes = 0;
};

struct Tile {
  const void* input;             // [groups][rows][32]
  const int32_t* group_offsets;  // [groups][rows], if the kernel has `offset_groups`
  Block weights;
  int64_t groups;
  const uint32_t* starts;  // what each row's sums start from; null adds to what `sums` holds
  uint32_t* sums;          // the bits of int32 or fp32
  int64_t sums_stride;
  Ahead ahead;
};

constexpr int kMaxTileRows = 12;
constexpr int kDigits = 2;  // of a float row that meets integer weights as int8 rows

struct Kernel {
  DType input = DType::kInt8;
  int tile_rows = 0;
  int64_t max_rows = 0;   // beyond this many, building a panel pays
  int weight_offset = 0;  // the kernel adds this to each weight, and `starts` must take it back
  // Fills one row's group offsets, or null. Both pointers step by `rows` entries for each group.
  void (*offset_groups)(const int8_t* input, int64_t groups, int64_t rows,
                        int32_t* offsets) = nullptr;
  void (*run[kMaxTileRows])(const Tile&) = {};  // by rows - 1
};

// One way to reach the weights: read in place by `direct`, or copied to a panel for many rows.
struct Reader {
  Kernel direct;
  void (*build_panel)(const Block& block, int64_t groups, void* panel) = nullptr;
};

// Everything for one kind of sum.
struct Arithmetic {
  Kernel panel;
  Reader int8, float16, stepped;
  // Panels of `blocks` blocks, one after the other, from plain [K, N] weights of any n and k.
  void (*build_panels_from_columns)(const Weights& weights, int64_t column, int64_t blocks,
                                    int64_t depth, int64_t groups, void* panels);
};

struct Kernels {
  Arithmetic integer, floating;
  int64_t panel_bytes;   // the most of one panel
  int64_t stream_bytes;  // the most weights for one call of a direct kernel
  bool streams_one_row;  // whether one row reads whole native tiles in order, with no prefetch

  // Makes the first of kDigits rows of integer sums the fp32 sums of the row that they spell.
  void (*join_digits)(uint32_t* sums, int64_t stride, int64_t columns);

  // Applies `scales` to a float panel of `groups` groups that starts at `column` and `depth`.
  void (*scale_panel)(const Gemm& gemm, int64_t column, int64_t depth, int64_t groups,
                      float* panel);
  // From a block of native int4 to int8 in [groups][32 channels][32].
  void (*widen_int4)(const Block& block, int64_t groups, int8_t* to);
  // From a block of stepped weights to the int8 block `to`, whose channels are 32 bytes apart.
  void (*expand_stepped)(const Block& from, int64_t groups, const Block& to);

  template <Isa>
  static const Kernels& of();
};

}  // namespace rknn::cpu
