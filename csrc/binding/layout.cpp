// The operators behind torch_rknn.layout, which picks their numbers from the chip table.
#include "binding/layout.h"

#include <bit>

#include "binding/control.h"
#include "binding/matrices.h"

namespace rknn::binding {
namespace {

bool is_tile_size(int64_t size) {
  return size >= 8 && size <= 64 && std::has_single_bit(uint64_t(size));
}

void check_tiles(const Tiles& tiles, DType dtype, bool one_row_tile) {
  const int64_t columns = std::clamp<int64_t>(tiles.tile_columns, 0, 256);
  const bool is_b_tile = is_tile_size(tiles.tile_rows) && size_of(dtype) <= 2 &&
                         tiles.tile_rows * size_of(dtype) >= 16 &&
                         (columns == 32 || columns * size_of(dtype) == 32);
  RKNN_CHECK((one_row_tile || is_b_tile) && columns % 2 == 0 &&
                 is_tile_size(tiles.nibbles ? columns / 2 : columns * size_of(dtype)) &&
                 tiles.segment >= 0 && tiles.segment % kSegmentUnit == 0 &&
                 (!tiles.nibbles || dtype == DType::kInt8),
             "no native layout has tiles of ", tiles.tile_rows, " x ", tiles.tile_columns,
             " such values, in segments of ", tiles.segment);
}

// Calls move(plain, tiles) for each matrix of the batch.
template <class Move>
void for_each_pair(const Matrices& matrices, const Tensor& tiled, Tiles tiles, Move move) {
  const int64_t bytes = tiled.numel() * tiled.element_size() / matrices.count();
  auto* first = static_cast<uint8_t*>(tiled.data_ptr());
  matrices.for_each([&](int64_t index) {
    Tiles one = tiles;
    one.data = first + index * bytes;
    move(matrices[index], one);
  });
}

std::string to_json(const NativeShape& shape) {
  if (shape.a_cell == 0) return "null";
  return to_string(Shape{shape.a_cell, shape.tile_n, shape.tile_k});
}

}  // namespace

Tensor to_tiles(Tensor plain, int64_t tile_rows, int64_t tile_columns, int64_t column_unit,
                int64_t segment, bool nibbles) {
  const DType dtype = dtype_of(plain, "the matrix");
  Tiles tiles{nullptr, 0, 0, tile_rows, tile_columns, segment, nibbles};
  check_tiles(tiles, dtype, tile_rows == 0);
  RKNN_CHECK(plain.dim() >= 2 && column_unit > 0 && column_unit <= kSegmentUnit &&
                 column_unit % tile_columns == 0,
             "expected a matrix, and padding to whole tiles");
  const Matrices matrices(tile_rows ? plain : with_dense_rows(plain, dtype));
  const int64_t rows = matrices.first().rows;
  tiles.rows = tile_rows ? round_up(rows, tile_rows) : rows;
  tiles.tile_rows = tile_rows ? tile_rows : rows;
  tiles.columns = round_up(matrices.first().columns, column_unit);

  Shape sizes(matrices.batch().begin(), matrices.batch().end());
  if (tile_rows) sizes.push_back(tiles.rows / tile_rows);
  sizes.insert(sizes.end(),
               {tiles.columns / tile_columns, tiles.tile_rows, tile_columns >> nibbles});
  Tensor tiled = empty(sizes, dtype);
  if (tiled.numel() == 0) return tiled;
  for_each_pair(matrices, tiled, tiles, [](const Plain& from, const Tiles& to) {
    if (!active<Tiler>().to_tiles(from, to, {})) fail_int4_range("the matrix");
  });
  return tiled;
}

Tensor from_tiles(Tensor tiled, int64_t rows, int64_t columns, int64_t segment, bool nibbles,
                  bool is_b) {
  const DType dtype = dtype_of(tiled, "the native tensor");
  const Sizes native = sizes_of(tiled);
  const int64_t rank = native.size(), batch_rank = rank - (is_b ? 4 : 3);
  RKNN_CHECK(batch_rank >= 0, "expected a native tensor, got shape ", to_string(native));
  Tiles tiles{nullptr, 0, 0, native[rank - 2], native[rank - 1] << nibbles, segment, nibbles};
  check_tiles(tiles, dtype, !is_b);
  tiles.rows = tiles.tile_rows * (is_b ? native[batch_rank] : 1);
  tiles.columns = tiles.tile_columns * native[rank - 3];
  RKNN_CHECK(rows >= 0 && rows <= tiles.rows && columns >= 0 && columns <= tiles.columns,
             "a native tensor of shape ", to_string(native), " does not hold a matrix of shape ",
             to_string(is_b ? Shape{columns, rows} : Shape{rows, columns}));

  Shape sizes(native.begin(), native.begin() + batch_rank);
  sizes.insert(sizes.end(), {is_b ? columns : rows, is_b ? rows : columns});
  Tensor plain = empty(sizes, dtype);
  if (plain.numel() == 0) return plain;
  for_each_pair(Matrices(plain, is_b), dense(tiled), tiles, [](const Plain& to, const Tiles& from) {
    active<Tiler>().from_tiles(from, to, {});
  });
  return plain;
}

// {name: [segment, then [A cell, tile N, tile K] or null for float16, int8 and int4]}
RKNN_CONTROL(chips) {
  std::ostringstream json;
  for (const Chip& chip : chips()) {
    json << (&chip == chips().data() ? "{\"" : ", \"") << chip.name << "\": ["
         << chip.runtime_segment_k << ", " << to_json(chip.float16) << ", " << to_json(chip.int8)
         << ", " << to_json(chip.int4) << "]";
  }
  return json.str() + "}";
}

STABLE_TORCH_LIBRARY_FRAGMENT(rknn, m) {
  m.def(
      "_to_tiles(Tensor plain, int tile_rows, int tile_columns, int column_unit, int segment, "
      "bool nibbles) -> Tensor");
  m.def(
      "_from_tiles(Tensor tiled, SymInt rows, SymInt columns, int segment, bool nibbles, "
      "bool is_b) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(rknn, CPU, m) {
  m.impl("_to_tiles", TORCH_BOX(&to_tiles));
  m.impl("_from_tiles", TORCH_BOX(&from_tiles));
}

}  // namespace rknn::binding
