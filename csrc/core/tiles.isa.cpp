// A matrix whose rows are consecutive moves in blocks that fit L1, and a transposed one in patches.
// Either passes through a staging buffer where it is ragged, or is changed on the way.
#include "core/tiles.h"

#include "core/bytes.h"
#include "core/threads.h"
#include "core/transpose.h"

namespace rknn {
namespace {

constexpr int64_t kTaskBytes = 1 << 17;                // less work does not repay waking a thread
constexpr int64_t kBlockRows = 16, kBlockWidth = 512;  // the width is in bytes
constexpr int64_t kStripRows = 64;  // go from left to right together; measured on a Zen 5
constexpr int kMostPatchLines = 64;

using Words = Vector<int16_t>;

bool is_transposed(const Plain& plain) { return plain.column_stride != 1; }

// The rows of `plain`, or its columns if it is transposed.
Lines lines_of(const Plain& plain) {
  return {plain.data,
          (is_transposed(plain) ? plain.column_stride : plain.row_stride) * plain.element_bytes};
}

// Where the rows of one column of tiles lie.
class TileColumn {
 public:
  TileColumn(const Tiles& tiles, int64_t column, int64_t element_bytes) {
    const auto bytes = [&](int64_t values) {
      return tiles.nibbles ? values / 2 : values * element_bytes;
    };
    const int64_t segment = tiles.segment ? tiles.segment : tiles.columns;
    const int64_t start = column / segment * segment;
    run = bytes(tiles.tile_columns);
    data_ = tiles.data + bytes(start * tiles.rows + (column - start) * tiles.tile_rows);
    length_ = bytes(min(segment, tiles.columns - start));
    inner_mask_ = tiles.tile_rows == tiles.rows ? -1 : tiles.tile_rows - 1;
  }

  uint8_t* operator[](int64_t row) const {
    return data_ + (row & ~inner_mask_) * length_ + (row & inner_mask_) * run;
  }

  int64_t run;  // the bytes in one row of a tile

 private:
  uint8_t* data_;
  int64_t length_, inner_mask_;
};

void copy_lines(Lines from, Lines to, int64_t count, int64_t bytes) {
  for (int64_t line = 0; line < count; ++line) std::memcpy(to[line], from[line], bytes);
}

// `raised` is the union of the bits of some values, each plus 8.
RKNN_INLINE bool is_int4(Bytes raised) { return reduce_max(U32(raised & 0xf0)) == 0; }

RKNN_INLINE int32_t total(Words sums) {
  return reduce_sum((I32(U32(sums) << 16) >> 16) + (I32(sums) >> 16));
}
RKNN_INLINE Words even_bytes(Bytes bytes) { return Words(BytePairs(bytes) << 8) >> 8; }
RKNN_INLINE Words odd_bytes(Bytes bytes) { return Words(bytes) >> 8; }

void flip_sign_bits(const uint8_t* from, uint8_t* to, int64_t count) {
  for_each_vector(count, [&](int64_t offset, int64_t length) RKNN_INLINE_LAMBDA {
    const Bytes flipped = load_part<Bytes>(from + offset, length) ^ 0x80;
    std::memcpy(to + offset, &flipped, length);
  });
}

// A rectangle of the padded matrix, inside one segment. Its top left `rows` x `columns` are real.
struct Block {
  int64_t row, column;
  int64_t padded_rows, padded_columns;
  int64_t rows, columns;

  bool is_ragged() const { return rows < padded_rows || columns < padded_columns; }

  Lines lines_in(const Plain& plain) const {
    if (rows == 0 || columns == 0) return {plain.data, 0};
    return is_transposed(plain) ? lines_of(plain).from(column, row * plain.element_bytes)
                                : lines_of(plain).from(row, column * plain.element_bytes);
  }
};

// Calls body(block) on a matrix padded to rows x columns. The blocks of a row go to one thread.
template <class Body>
void for_each_block(const Plain& plain, int64_t rows, int64_t columns, int64_t height,
                    int64_t width, Body body) {
  const auto walk_strip = [&](int64_t begin, int64_t end) {
    for (int64_t column = 0; column < columns; column += width) {
      for (int64_t row = begin; row < end; row += height) {
        Block block{row, column, min(height, end - row), min(width, columns - column), 0, 0};
        block.rows = max<int64_t>(min(block.padded_rows, plain.rows - row), 0);
        block.columns = max<int64_t>(min(block.padded_columns, plain.columns - column), 0);
        body(block);
      }
    }
  };
  const int64_t row_bytes = max<int64_t>(columns * plain.element_bytes, 1);
  const int64_t least = round_up(ceil_div(kTaskBytes, row_bytes), height);
  parallel_for(rows, even_grain(rows, least), [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += kStripRows) walk_strip(begin, min(begin + kStripRows, end));
  });
}

// Runs are to tiles as elements are to a transposed matrix. Each cache line moves whole.
template <bool kToTiles, int kRun>
void move_runs(Lines lines, Lines tiles, int64_t rows, int64_t runs) {
  constexpr int kWidth = min(kRun, kVectorBytes), kSide = kVectorBytes / kWidth;
  const auto move = [&](int64_t row, int64_t run, auto copy) RKNN_INLINE_LAMBDA {
    const Lines plain = lines.from(row, run * kRun), tiled = tiles.from(run, row * kRun);
    kToTiles ? copy(plain, tiled) : copy(tiled, plain);
  };
  const auto one = [](Lines from, Lines to) RKNN_INLINE_LAMBDA {
    unroll<kRun / kWidth>([&](auto i) RKNN_INLINE_LAMBDA {
      store(to.data + i * kWidth, load<Vector<uint8_t, kWidth>>(from.data + i * kWidth));
    });
  };
  const auto square = [&](Lines from, Lines to) RKNN_INLINE_LAMBDA {
    if constexpr (kSide > 1) return transpose_units<kRun>(from, to);
    one(from, to);
  };
  constexpr int kRunsInLine = 64 / kRun;
  for (int64_t run = 0; run < runs; run += kRunsInLine) {
    const int64_t end = min(run + kRunsInLine, runs);
    int64_t row = 0;
    for (; end == run + kRunsInLine && row + kSide <= rows; row += kSide) {
      unroll<kRunsInLine / kSide>([&](auto i)
                                      RKNN_INLINE_LAMBDA { move(row, run + i * kSide, square); });
    }
    for (; row < rows; ++row) {
      for (int64_t each = run; each < end; ++each) move(row, each, one);
    }
  }
}

// Copies a padded block between `lines`, which hold nibbles if the tiles do, and its tiles.
template <bool kToTiles>
void move_block(Lines lines, const Tiles& tiles, const Block& block, int64_t element_bytes) {
  const TileColumn column(tiles, block.column, element_bytes);
  const auto move = column.run == 8    ? move_runs<kToTiles, 8>
                    : column.run == 16 ? move_runs<kToTiles, 16>
                    : column.run == 32 ? move_runs<kToTiles, 32>
                                       : move_runs<kToTiles, 64>;
  for (int64_t done = 0; done < block.padded_rows; done += tiles.tile_rows) {
    move(lines.from(done, 0), {column[block.row + done], column.run * tiles.tile_rows},
         min(tiles.tile_rows, block.padded_rows - done), block.padded_columns / tiles.tile_columns);
  }
}

// Adds up a row of int8. With kNibbles, also packs it and notes its bits, as `is_int4` takes them.
template <bool kNibbles>
RKNN_INLINE int32_t scan_row(const uint8_t* from, int64_t count, uint8_t* nibbles, Bytes& raised) {
  Words sums{};
  for_each_vector(count, [&](int64_t offset, int64_t length) RKNN_INLINE_LAMBDA {
    const Bytes values = load_part<Bytes>(from + offset, length);
    sums += even_bytes(values) + odd_bytes(values);
    if constexpr (kNibbles) {
      raised |= values + 8;
      store(nibbles + offset / 2, nibbles_of(values));
    }
  });
  return total(sums);
}

bool block_to_tiles(const Plain& from, const Tiles& to, const TileOptions options,
                    const Block block) {
  alignas(64) uint8_t buffer[kBlockRows * kBlockWidth];
  const Lines staging{buffer, kBlockWidth};
  Lines lines = block.lines_in(from);
  if (block.is_ragged()) {
    std::memset(buffer, 0, block.padded_rows * kBlockWidth);
    if (block.columns) copy_lines(lines, staging, block.rows, block.columns * from.element_bytes);
    lines = staging;
  }
  if (options.subtract_128) {
    for (int64_t row = 0; row < block.rows; ++row) {
      flip_sign_bits(lines[row], staging[row], block.columns);
    }
    lines = staging;
  }
  Bytes raised{};
  for (int64_t row = 0; (to.nibbles || options.row_sums) && row < block.rows; ++row) {
    const uint32_t sum =
        to.nibbles ? scan_row<true>(lines[row], block.padded_columns, staging[row], raised)
                   : scan_row<false>(lines[row], block.padded_columns, nullptr, raised);
    if (options.row_sums) options.row_sums[block.row + row] += sum;
  }
  move_block<true>(to.nibbles ? staging : lines, to, block, from.element_bytes);
  return is_int4(raised);
}

void block_from_tiles(const Tiles& from, const Plain& to, const TileOptions options,
                      const Block block) {
  alignas(64) uint8_t buffer[kBlockRows * kBlockWidth], packed[kBlockRows * kBlockWidth / 2];
  const Lines target = block.lines_in(to), nibbles{packed, kBlockWidth / 2};
  const Lines values = block.is_ragged() ? Lines{buffer, kBlockWidth} : target;
  move_block<false>(from.nibbles ? nibbles : values, from, block, to.element_bytes);
  for (int64_t row = 0; (from.nibbles || options.subtract_128) && row < block.rows; ++row) {
    if (from.nibbles) unpack_nibbles(nibbles[row], values[row], block.padded_columns, true);
    if (options.subtract_128) flip_sign_bits(values[row], values[row], block.padded_columns);
  }
  if (block.is_ragged()) copy_lines(values, target, block.rows, block.columns * to.element_bytes);
}

// Room for a patch.
struct Staging {
  alignas(64) uint8_t data[kMostPatchLines * kPatchWidth];

  operator Lines() { return {data, kPatchWidth}; }
};

// The patch itself if it is whole, or else a copy that `fill` pads.
RKNN_INLINE Lines padded_patch(const Plain& plain, const Block& block, int64_t lines, uint8_t fill,
                               Staging& spare) {
  const int64_t bytes = block.rows * plain.element_bytes;
  if (bytes == kPatchWidth && block.columns == lines) return block.lines_in(plain);
  std::memset(spare.data, fill, lines * kPatchWidth);
  if (bytes) copy_lines(block.lines_in(plain), spare, block.columns, bytes);
  return spare;
}

// The bands of the patch at `row`. Those beyond the last row go to `spare`.
template <class T>
RKNN_INLINE Bands bands_in(const Tiles& tiles, const Block& block, Staging& spare) {
  const TileColumn column(tiles, block.column, sizeof(T));
  Bands bands{{}, column.run};
  unroll<kPatchWidth / 16>([&](auto i) RKNN_INLINE_LAMBDA {
    const int64_t row = block.row + i * (16 / sizeof(T));
    bands.first[i] = row < tiles.rows ? column[row] : spare.data;
  });
  return bands;
}

// Flips, adds up and packs the kLines lines of a patch of bytes. In a transposed matrix none of
// that crosses lanes, and nibbles leave half as much to transpose.
template <int kLines, bool kNibbles>
RKNN_INLINE bool scan_patch(Lines from, Lines to, uint8_t flip, int16_t (&sums)[kPatchWidth]) {
  constexpr int kVectors = kPatchWidth / kVectorBytes;
  Words even[kVectors] = {}, odd[kVectors] = {};
  Bytes raised{};
  for (int line = 0; line < kLines; line += 2) {
    unroll<kVectors>([&](auto v) RKNN_INLINE_LAMBDA {
      const Bytes a = load<Bytes>(from[line] + v * kVectorBytes) ^ flip,
                  b = load<Bytes>(from[line + 1] + v * kVectorBytes) ^ flip;
      if constexpr (kNibbles) {
        raised |= (a + 8) | (b + 8);
        even[v] += even_bytes(a + b), odd[v] += odd_bytes(a + b);
        store(to[line / 2] + v * kVectorBytes, (a & 0x0f) | Bytes(BytePairs(b & 0x0f) << 4));
      } else {
        even[v] += even_bytes(a) + even_bytes(b), odd[v] += odd_bytes(a) + odd_bytes(b);
        store(to[line] + v * kVectorBytes, a), store(to[line + 1] + v * kVectorBytes, b);
      }
    });
  }
  unroll<2 * kVectors>([&](auto i) RKNN_INLINE_LAMBDA {
    store(sums + i * 2 * kLanes, zip<i % 2>(even[i / 2], odd[i / 2]));
  });
  return !kNibbles || is_int4(raised);
}

// Undoes `scan_patch`.
template <int kLines, bool kNibbles>
RKNN_INLINE void restore_patch(Lines from, Lines to, uint8_t flip) {
  for (int line = 0; line < kLines; ++line) {
    unroll<kPatchWidth / kVectorBytes>([&](auto v) RKNN_INLINE_LAMBDA {
      Bytes values = load<Bytes>(from[line >> kNibbles] + v * kVectorBytes);
      if constexpr (kNibbles) values = ((Bytes(BytePairs(values) >> line % 2 * 4) & 0x0f) ^ 8) - 8;
      store(to[line] + v * kVectorBytes, values ^ flip);
    });
  }
}

// Moves a transposed matrix of T, one patch for each row of a tile that has kLines values.
template <class T, int kLines, bool kNibbles>
struct Patches {
  static constexpr int kRows = kPatchWidth / sizeof(T), kRun = kLines * sizeof(T) >> kNibbles;

  static bool to_tiles(const Plain& from, const Tiles& to, const TileOptions options) {
    const uint8_t flip = options.subtract_128 ? 0x80 : 0;
    std::atomic<bool> fits = true;
    for_each_block(from, to.rows, to.columns, kRows, kLines, [&](const Block& block) {
      Staging staging, spare;
      Lines patch = padded_patch(from, block, kLines, flip, staging);
      // No hardware prefetcher follows these lines. From DRAM, this is half as fast again.
      for (int line = 2 * kLines; line < 3 * kLines; ++line) {
        __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(patch.data) + line * patch.stride), 0,
                           2);
      }
      if (sizeof(T) == 1 && (kNibbles || flip || options.row_sums)) {
        int16_t sums[kPatchWidth];
        if (!scan_patch<kLines, kNibbles>(patch, staging, flip, sums)) fits = false;
        for (int64_t i = 0; options.row_sums && i < block.padded_rows; i += kLanes) {
          int32_t* totals = options.row_sums + block.row + i;
          store(totals, load<U32>(totals) + U32(load_ints(sums + i)));
        }
        patch = staging;
      }
      transpose_patch<true, T, kRun>(patch, bands_in<T>(to, block, spare));
    });
    return fits;
  }

  static void from_tiles(const Tiles& from, const Plain& to, const TileOptions options) {
    const uint8_t flip = options.subtract_128 ? 0x80 : 0;
    for_each_block(to, to.rows, to.columns, kRows, kLines, [&](const Block& block) {
      Staging staging, spare;
      const bool whole = block.rows == kRows && block.columns == kLines;
      const bool changed = kNibbles || flip;
      const Lines target = block.lines_in(to), values = whole ? target : spare;
      transpose_patch<false, T, kRun>(changed ? staging : values,
                                      bands_in<T>(from, block, staging));
      if (changed) restore_patch<kLines, kNibbles>(staging, values, flip);
      if (!whole) copy_lines(values, target, block.columns, block.rows * sizeof(T));
    });
  }
};

// Calls `body` with the Patches for the tiles of a native B.
template <class Body>
auto with_patches(const Tiles& tiles, int64_t element_bytes, Body body) {
  if (tiles.nibbles) return body(Patches<uint8_t, 32, true>{});
  if (element_bytes == 1) return body(Patches<uint8_t, 32, false>{});
  if (tiles.tile_columns == 16) return body(Patches<uint16_t, 16, false>{});
  return body(Patches<uint16_t, 32, false>{});
}

bool to_tiles(const Plain& from, const Tiles& to, const TileOptions& options) {
  const int64_t size = from.element_bytes;
  if (options.row_sums) std::memset(options.row_sums, 0, to.rows * sizeof(int32_t));
  if (is_transposed(from)) {
    return with_patches(to, size, [&](auto by) { return by.to_tiles(from, to, options); });
  }
  std::atomic<bool> fits = true;
  for_each_block(from, to.rows, to.columns, kBlockRows, kBlockWidth / size,
                 [&](const Block& block) {
                   if (!block_to_tiles(from, to, options, block)) fits = false;
                 });
  return fits;
}

void from_tiles(const Tiles& from, const Plain& to, const TileOptions& options) {
  const int64_t size = to.element_bytes;
  if (is_transposed(to)) {
    return with_patches(from, size, [&](auto by) { by.from_tiles(from, to, options); });
  }
  for_each_block(to, to.rows, round_up(to.columns, from.tile_columns), kBlockRows,
                 kBlockWidth / size,
                 [&](const Block& block) { block_from_tiles(from, to, options, block); });
}

template <class T>
void transpose_as(const Plain& from, uint8_t* to) {
  constexpr int kSide = kPatchWidth / sizeof(T);
  for_each_block(from, from.rows, from.columns, kSide, kSide, [&](const Block& block) {
    Staging staging, spare;
    const Lines target =
        Lines{to, from.columns * from.element_bytes}.from(block.row, block.column * sizeof(T));
    const bool whole = block.rows == kSide && block.columns == kSide;
    const Lines rows = whole ? target : spare;
    transpose_patch<true, T, kPatchWidth>(
        padded_patch(from, block, kSide, 0, staging),
        {{rows[0], rows[kSide / 4], rows[kSide / 2], rows[kSide / 4 * 3]}, rows.stride});
    if (!whole) copy_lines(rows, target, block.rows, block.columns * sizeof(T));
  });
}

void transpose(const Plain& from, uint8_t* to) {
  if (from.element_bytes == 1) return transpose_as<uint8_t>(from, to);
  if (from.element_bytes == 2) return transpose_as<uint16_t>(from, to);
  transpose_as<uint32_t>(from, to);
}

bool fits_int4(const Plain& values) {
  const Lines lines = lines_of(values);
  const int64_t count = is_transposed(values) ? values.columns : values.rows;
  const int64_t width = is_transposed(values) ? values.rows : values.columns;
  std::atomic<bool> fits = true;
  parallel_for(count, ceil_div(kTaskBytes, width + 1), [&](int64_t begin, int64_t end) {
    Bytes raised{};
    for (int64_t line = begin; line < end; ++line) {
      for_each_vector(width, [&](int64_t offset, int64_t length) RKNN_INLINE_LAMBDA {
        raised |= load_part<Bytes>(lines[line] + offset, length) + 8;
      });
    }
    if (!is_int4(raised)) fits = false;
  });
  return fits;
}

}  // namespace

template <Isa>
const Tiler& Tiler::of() {
  static constexpr Tiler kTable{rknn::to_tiles, rknn::from_tiles, rknn::transpose, rknn::fits_int4};
  return kTable;
}
template const Tiler& Tiler::of<kIsa>();

}  // namespace rknn
