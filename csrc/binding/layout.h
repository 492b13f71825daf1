// Batches of matrices to and from the NPU's native layouts (core/tiles.h).
#pragma once

#include "binding/operator.h"

namespace rknn::binding {

// [..., rows, columns] to [..., row tiles, column tiles, tile_rows, tile_columns]. With no
// `tile_rows` it is native A or C, [..., column tiles, rows, tile_columns]. Columns are padded to
// `column_unit`, and `nibbles` halves the last dimension.
Tensor to_tiles(Tensor plain, int64_t tile_rows, int64_t tile_columns, int64_t column_unit,
                int64_t segment, bool nibbles);

// The inverse, without the padding. With `is_b`, it takes the first form and returns
// [..., columns, rows].
Tensor from_tiles(Tensor tiled, int64_t rows, int64_t columns, int64_t segment, bool nibbles,
                  bool is_b);

}  // namespace rknn::binding
