// Moves whole matrices between plain strides and the NPU's native layouts: `active<Tiler>()`.
//
// Native A, B and C are one layout with different numbers:
//   [column segment][row tile][column tile][tile_rows][tile_columns]
// A and C have a single row tile, which holds every row. B is tiled as [N, K].
#pragma once

#include <cstdint>

#include "core/isa.h"

namespace rknn {

// Elements are 1, 2 or 4 bytes. Strides count elements, and one of them is 1.
struct Plain {
  uint8_t* data;
  int64_t element_bytes;
  int64_t rows, columns;
  int64_t row_stride, column_stride;
};

// Sizes count values, and rows and columns include the padding.
struct Tiles {
  uint8_t* data;
  int64_t rows, columns;
  int64_t tile_rows;     // 8, 16, 32, 64, or `rows`
  int64_t tile_columns;  // 8, 16, 32 or 64 bytes of them
  int64_t segment;       // a multiple of kSegmentUnit, or 0 for none
  bool nibbles;          // two int8 values to a byte, the even one low
};

constexpr int64_t kSegmentUnit = 2048;

// Extra work on one-byte values, done while they are in cache.
struct TileOptions {
  bool subtract_128 = false;    // the plain side is uint8, and the tiles int8
  int32_t* row_sums = nullptr;  // to_tiles only: one for each padded row
};

// These use the thread pool. Only a B may be transposed: its tiles have 32 columns and at least 16
// bytes of rows, or for float16 also 16 columns.
struct Tiler {
  // Writes all of `to`, with zeros for padding. False if a value does not fit its nibble.
  bool (*to_tiles)(const Plain& from, const Tiles& to, const TileOptions& options);
  void (*from_tiles)(const Tiles& from, const Plain& to, const TileOptions& options);

  // Copies a matrix whose row stride is 1 to dense rows.
  void (*transpose)(const Plain& from, uint8_t* to);

  // Whether every int8 value is in -8..7.
  bool (*fits_int4)(const Plain& values);

  template <Isa>
  static const Tiler& of();
};

}  // namespace rknn
