// A matrix moves in blocks that fit L1. A block passes through a staging buffer only if it is
// transposed, ragged or changed on the way.
#include "core/tiles.h"

#include "core/bytes.h"
#include "core/threads.h"
#include "core/transpose.h"

namespace rknn {
namespace {

constexpr int64_t kStagingBytes = 16384;
constexpr int64_t kTaskBytes = 1 << 17;  // less work does not repay waking a thread
constexpr int kRowsAtOnce = 8;           // divides every tile, and stays within L1's ways

void flip_sign_bits(const uint8_t* from, uint8_t* to, int64_t count) {
  for_each_vector(count, [&](int64_t offset, int64_t length) RKNN_INLINE_LAMBDA {
    const Bytes flipped = load_part<Bytes>(from + offset, length) ^ 0x80;
    std::memcpy(to + offset, &flipped, length);
  });
}

// At most 2048 bytes, so that no 16-bit lane overflows.
RKNN_INLINE int32_t sum_int8(const uint8_t* values, int64_t count) {
  using Words = Vector<int16_t>;
  Words sums{};
  for_each_vector(count, [&](int64_t offset, int64_t length) RKNN_INLINE_LAMBDA {
    const BytePairs pairs = load_part<BytePairs>(values + offset, length);
    sums += (Words(pairs << 8) >> 8) + (Words(pairs) >> 8);
  });
  return reduce_sum((I32(U32(sums) << 16) >> 16) + (I32(sums) >> 16));
}

bool lines_fit_int4(Lines lines, int64_t count, int64_t width) {
  Bytes seen{};
  for (int64_t line = 0; line < count; ++line) {
    for_each_vector(width, [&](int64_t offset, int64_t length) RKNN_INLINE_LAMBDA {
      seen |= load_part<Bytes>(lines[line] + offset, length) + 8;
    });
  }
  return reduce_max(U32(seen & 0xf0)) == 0;
}

// A rectangle of the padded matrix, inside one segment. Its top left `rows` x `columns` are real.
struct Block {
  int64_t row, column;
  int64_t padded_rows, padded_columns;
  int64_t rows, columns;

  bool is_ragged() const { return rows < padded_rows || columns < padded_columns; }
};

bool is_transposed(const Plain& plain) { return plain.column_stride != 1; }

// The block's lines in `plain`: its rows, or its columns if it is transposed.
Lines lines_of(const Plain& plain, const Block& block) {
  const int64_t first = block.row * plain.row_stride + block.column * plain.column_stride;
  const int64_t stride = is_transposed(plain) ? plain.column_stride : plain.row_stride;
  return {plain.data + (block.rows && block.columns ? first * plain.element_bytes : 0),
          stride * plain.element_bytes};
}

// Calls body(block, staging). The blocks of a row go to one thread, from left to right.
template <class Body>
void for_each_block(const Plain& plain, int64_t rows, int64_t columns, Body body) {
  const int64_t size = plain.element_bytes;
  const int64_t height = is_transposed(plain) ? 64 : 32;
  const int64_t width_bytes = kStagingBytes / height, width = width_bytes / size;
  const int64_t task_rows = round_up(ceil_div(kTaskBytes, max<int64_t>(columns * size, 1)),
                                     is_transposed(plain) ? 128 : height);
  parallel_for(rows, task_rows, [&](int64_t begin, int64_t end) {
    alignas(64) uint8_t staging[kStagingBytes];
    for (int64_t column = 0; column < columns; column += width) {
      for (int64_t row = begin; row < end; row += height) {
        Block block{row, column, min(height, end - row), min(width, columns - column), 0, 0};
        block.rows = max<int64_t>(min(block.padded_rows, plain.rows - row), 0);
        block.columns = max<int64_t>(min(block.padded_columns, plain.columns - column), 0);
        body(block, Lines{staging, width_bytes});
      }
    }
  });
}

// Runs are to tiles as elements are to a transposed matrix.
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
  int64_t run = 0;
  for (; rows == kRowsAtOnce && run + kSide <= runs; run += kSide) {
    unroll<kRowsAtOnce / kSide>([&](auto square) RKNN_INLINE_LAMBDA {
      if constexpr (kSide == 1) {
        move(square, run, one);
      } else {
        move(square * kSide, run,
             [](Lines from, Lines to) RKNN_INLINE_LAMBDA { transpose_units<kRun>(from, to); });
      }
    });
  }
  for (; run < runs; ++run) {
    for (int64_t row = 0; row < rows; ++row) move(row, run, one);
  }
}

// Copies a padded block between `lines`, which hold nibbles if the tiles do, and its tiles.
template <bool kToTiles>
void move_block(Lines lines, const Tiles& tiles, const Block& block, int64_t element_bytes) {
  const auto bytes = [&](int64_t values) {
    return tiles.nibbles ? values / 2 : values * element_bytes;
  };
  const int64_t segment = tiles.segment ? tiles.segment : tiles.columns;
  const int64_t start = block.column / segment * segment;
  const int64_t length = min(segment, tiles.columns - start);
  const int64_t run = bytes(tiles.tile_columns), runs = block.padded_columns / tiles.tile_columns;
  const auto move = run == 8    ? move_runs<kToTiles, 8>
                    : run == 16 ? move_runs<kToTiles, 16>
                    : run == 32 ? move_runs<kToTiles, 32>
                                : move_runs<kToTiles, 64>;
  for (int64_t done = 0; done < block.padded_rows; done += kRowsAtOnce) {
    const int64_t row = block.row + done, inner = row % tiles.tile_rows;
    const int64_t first = start * tiles.rows + (row - inner) * length +
                          (block.column - start) * tiles.tile_rows + inner * tiles.tile_columns;
    move(lines.from(done, 0), {tiles.data + bytes(first), run * tiles.tile_rows},
         min<int64_t>(kRowsAtOnce, block.padded_rows - done), runs);
  }
}

bool to_tiles(const Plain& from, const Tiles& to, const TileOptions& options) {
  const int64_t size = from.element_bytes;
  std::atomic<bool> fits = true;
  if (options.row_sums) std::memset(options.row_sums, 0, to.rows * sizeof(int32_t));
  for_each_block(from, to.rows, to.columns, [&](const Block& block, Lines staging) {
    Lines lines = lines_of(from, block);
    const auto stage = [&](int64_t rows, int64_t count, auto copy) {
      for (int64_t row = 0; row < rows; ++row) copy(lines[row], staging[row], count);
      lines = staging;
    };
    if (block.is_ragged()) std::memset(staging.data, 0, block.padded_rows * staging.stride);
    if (is_transposed(from)) {
      transpose_block(lines, staging, block.columns, block.rows, size);
      lines = staging;
    } else if (block.is_ragged()) {
      stage(block.rows, block.columns * size,
            [](const uint8_t* line, uint8_t* copy, int64_t bytes) {
              std::memcpy(copy, line, bytes);
            });
    }
    if (options.subtract_128) stage(block.rows, block.columns, flip_sign_bits);
    for (int64_t row = 0; options.row_sums && row < block.rows; ++row) {
      int32_t& sum = options.row_sums[block.row + row];
      sum = uint32_t(sum) + sum_int8(lines[row], block.padded_columns);
    }
    if (to.nibbles) {
      if (!lines_fit_int4(lines, block.rows, block.padded_columns)) fits = false;
      stage(block.rows, block.padded_columns, pack_nibbles);
    }
    move_block<true>(lines, to, block, size);
  });
  return fits;
}

void from_tiles(const Tiles& from, const Plain& to, const TileOptions& options) {
  const int64_t size = to.element_bytes, columns = round_up(to.columns, from.tile_columns);
  for_each_block(to, to.rows, columns, [&](const Block& block, Lines staging) {
    const Lines target = lines_of(to, block);
    const bool direct = !is_transposed(to) && !block.is_ragged();
    const Lines values = direct ? target : staging;
    if (from.nibbles) {
      alignas(64) uint8_t buffer[kStagingBytes / 2];
      const Lines nibbles{buffer, staging.stride / 2};
      move_block<false>(nibbles, from, block, size);
      for (int64_t row = 0; row < block.rows; ++row) {
        unpack_nibbles(nibbles[row], values[row], block.padded_columns, true);
      }
    } else {
      move_block<false>(values, from, block, size);
    }
    for (int64_t row = 0; options.subtract_128 && row < block.rows; ++row) {
      flip_sign_bits(values[row], values[row], block.padded_columns);
    }
    if (is_transposed(to)) return transpose_block(values, target, block.rows, block.columns, size);
    for (int64_t row = 0; !direct && row < block.rows; ++row) {
      std::memcpy(target[row], values[row], block.columns * size);
    }
  });
}

void transpose(const Plain& from, uint8_t* to) {
  const int64_t size = from.element_bytes;
  for_each_block(from, from.rows, from.columns, [&](const Block& block, Lines staging) {
    // Staged, so that each line of the result is written once and whole.
    transpose_block(lines_of(from, block), staging, block.columns, block.rows, size);
    const Lines target = Lines{to, from.columns * size}.from(block.row, block.column * size);
    for (int64_t row = 0; row < block.rows; ++row) {
      std::memcpy(target[row], staging[row], block.columns * size);
    }
  });
}

bool fits_int4(const Plain& values) {
  const bool transposed = is_transposed(values);
  const Lines lines{values.data, transposed ? values.column_stride : values.row_stride};
  const int64_t count = transposed ? values.columns : values.rows;
  const int64_t width = transposed ? values.rows : values.columns;
  std::atomic<bool> fits = true;
  parallel_for(count, ceil_div(kTaskBytes, width + 1), [&](int64_t begin, int64_t end) {
    if (!lines_fit_int4(lines.from(begin, 0), end - begin, width)) fits = false;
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
