// The packed form of a matmul's B: core/format.h with column sums for integers, and no scales.
#pragma once

#include <optional>

#include "binding/operator.h"
#include "core/tiles.h"

namespace rknn::binding {

Header header_for_b(int64_t k, int64_t n, DType dtype, bool int4);

// Packs `b`, as [N, K], into `buffer` of packed_bytes(header).
Packed pack_matrix(const Plain& b, const Header& header, void* buffer);

// Whether a tensor that has data starts as a packed one does.
bool has_packed_header(const Tensor& tensor);

// Checks a tensor from pack_b against the stated shape, if any. A meta tensor gives a view with no
// data, whose header follows from its size: uint8 then passes for int8.
Packed open_packed_b(const Tensor& tensor, const std::optional<Shape>& shape, bool transposed);

// What the matrix was before it was packed.
DType source_dtype(const Header& header);

}  // namespace rknn::binding
