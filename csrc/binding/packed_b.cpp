// rknn::pack_b and rknn::unpack_b.
#include "binding/packed_b.h"

#include <cstring>

#include "binding/matrices.h"

namespace rknn::binding {
namespace {

Tiles tiles_of(const Packed& packed) {
  const Weights& weights = packed.weights;
  return {packed.payload,
          weights.padded_n(),
          weights.padded_k(),
          weights.tiling.n,
          weights.tiling.k,
          weights.tiling.segment_k,
          weights.encoding == Encoding::kInt4};
}

Header header_from_size(int64_t k, int64_t n, int64_t bytes) {
  const Header headers[] = {header_for_b(k, n, DType::kInt8, false),
                            header_for_b(k, n, DType::kFloat16, false),
                            header_for_b(k, n, DType::kInt8, true)};
  for (const Header& header : headers) {
    if (packed_bytes(header) == bytes) return header;
  }
  fail("the packed tensor is truncated, or was not packed with K = ", k, " and N = ", n,
       ": expected ", packed_bytes(headers[0]), " bytes for int8, ", packed_bytes(headers[1]),
       " for float16 or ", packed_bytes(headers[2]), " for int4, got ", bytes);
}

Tensor pack_b(Tensor b, bool trans_b, std::optional<int64_t> b_bits) {
  const ScalarType type = b.scalar_type();
  const bool int4 = is_int4(b_bits, "b_bits");
  RKNN_CHECK(b.dim() == 2, "expected b to be a matrix, got shape ", to_string(sizes_of(b)));
  RKNN_CHECK(type == ScalarType::Char || (type == ScalarType::Byte && !int4) ||
                 (type == ScalarType::Half && !b_bits),
             "expected b to be float16, int8 or uint8, and int8 for 4 bits; got ", to_string(type),
             b_bits ? " with b_bits=" + std::to_string(*b_bits) : "");
  const Header header = header_for_b(b.size(trans_b), b.size(!trans_b), dtype_of(b, "b"), int4);
  if (!b.is_cpu()) return checked(DType::kInt8);
  Tensor packed = empty(Shape{packed_bytes(header)}, DType::kInt8);
  pack_matrix(Matrices(b, !trans_b).first(), header, packed.data_ptr());
  return packed;
}

Tensor unpack_b(Tensor tensor, std::optional<Shape> b_shape, std::optional<ScalarType> dtype,
                bool trans_b) {
  RKNN_CHECK(tensor.is_cpu() || (b_shape && dtype),
             "a trace cannot read the packed tensor: pass b_shape and dtype to unpack_b");
  const Packed packed = open_packed_b(tensor, b_shape, trans_b);
  if (!tensor.is_cpu()) return checked(dtype_of(*dtype, "dtype"));
  const DType source = source_dtype(packed.header);
  RKNN_CHECK(!dtype || dtype_of(*dtype, "dtype") == source, "expected a tensor packed from ",
             to_string(*dtype), ", got one packed from ", to_string(source));
  const int64_t n = packed.weights.n, k = packed.weights.k;
  Tensor b = empty(trans_b ? Shape{n, k} : Shape{k, n}, source);
  active<Tiler>().from_tiles(tiles_of(packed), Matrices(b, !trans_b).first(),
                             {.subtract_128 = source == DType::kUInt8});
  return b;
}

}  // namespace

Header header_for_b(int64_t k, int64_t n, DType dtype, bool int4) {
  constexpr int64_t kMaxSize = 1 << 30;
  RKNN_CHECK(k >= 0 && k <= kMaxSize && n >= 0 && n <= kMaxSize,
             "expected a packed B with K and N from 0 to ", kMaxSize, ", got K = ", k,
             " and N = ", n);
  Header header;
  header.encoding = is_float(dtype) ? Encoding::kFloat16 : int4 ? Encoding::kInt4 : Encoding::kInt8;
  header.flags = (is_float(dtype) ? 0 : Header::kColumnSums) |
                 (dtype == DType::kUInt8 ? Header::kWasUnsigned : 0);
  header.n = n;
  header.k = k;
  header.tiling = packed_tiling(neutral_chip(), header.encoding);
  return header;
}

Packed pack_matrix(const Plain& b, const Header& header, void* buffer) {
  // Not create_packed: every byte is written below, and zeroing them first is a second pass.
  std::memcpy(buffer, &header, sizeof header);
  const Packed packed = rknn::open_packed(buffer, packed_bytes(header));
  const TileOptions options{source_dtype(header) == DType::kUInt8, packed.column_sums};
  if (!active<Tiler>().to_tiles(b, tiles_of(packed), options)) fail_int4_range("b");
  return packed;
}

bool has_packed_header(const Tensor& tensor) {
  return tensor.dim() == 1 && tensor.scalar_type() == ScalarType::Char && tensor.is_cpu() &&
         tensor.is_contiguous() && tensor.numel() >= int64_t{sizeof Header::magic} &&
         std::memcmp(tensor.data_ptr(), Header{}.magic, sizeof Header::magic) == 0;
}

Packed open_packed_b(const Tensor& tensor, const std::optional<Shape>& shape, bool transposed) {
  Packed packed;
  if (shape) {
    RKNN_CHECK(shape->size() == 2, "expected b_shape to have two sizes, got ", to_string(*shape));
    check_flat(tensor);
    packed.header = header_from_size((*shape)[transposed], (*shape)[!transposed], tensor.numel());
    const Header& stated = packed.header;
    packed.weights = {
        .encoding = stated.encoding, .n = stated.n, .k = stated.k, .tiling = stated.tiling};
    if (!tensor.is_cpu()) return packed;
  }
  const Header stated = packed.header;
  packed = open_packed(tensor);
  const Header& header = packed.header;
  const bool int4 = header.encoding == Encoding::kInt4;
  const Header expected = header_for_b(header.k, header.n, source_dtype(header), int4);
  RKNN_CHECK(header.flags == expected.flags && header.encoding == expected.encoding &&
                 header.rotation == 0 && !(int4 && source_dtype(header) == DType::kUInt8),
             "expected a tensor from pack_b, got one in another format, such as a Linear's");
  RKNN_CHECK(!shape || (header.k == stated.k && header.n == stated.n),
             "expected a tensor packed with K = ", stated.k, " and N = ", stated.n,
             ", as b_shape says; got K = ", header.k, " and N = ", header.n);
  return packed;
}

DType source_dtype(const Header& header) {
  if (header.encoding == Encoding::kFloat16) return DType::kFloat16;
  return header.flags & Header::kWasUnsigned ? DType::kUInt8 : DType::kInt8;
}

STABLE_TORCH_LIBRARY_FRAGMENT(rknn, m) {
  define_checked(m, "pack_b", "Tensor b, *, bool trans_b=False, int? b_bits=None");
  define_checked(m, "unpack_b",
                 "Tensor packed, SymInt[]? b_shape=None, ScalarType? dtype=None, *, "
                 "bool trans_b=False");
}

STABLE_TORCH_LIBRARY_IMPL(rknn, CPU, m) {
  m.impl("pack_b", TORCH_BOX(&pack_b));
  m.impl("unpack_b", TORCH_BOX(&unpack_b));
}

STABLE_TORCH_LIBRARY_IMPL(rknn, Meta, m) {
  m.impl("_check_pack_b", TORCH_BOX(&pack_b));
  m.impl("_check_unpack_b", TORCH_BOX(&unpack_b));
}

}  // namespace rknn::binding
