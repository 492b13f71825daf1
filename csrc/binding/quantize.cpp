// rknn::quantize and rknn::dequantize, which follow ONNX's QuantizeLinear and DequantizeLinear.
#include <algorithm>

#include "binding/values.h"
#include "core/affine.h"
#include "core/threads.h"

namespace rknn::binding {
namespace {

constexpr int64_t kTaskValues = 1 << 16;
constexpr int64_t kWhole = int64_t{1} << 62;  // a group that never ends

// Calls body(line, column, count) on the pieces of lines that make up `total` values.
template <class Body>
void for_each_piece(int64_t total, int64_t line_length, Body body) {
  parallel_for(total, even_grain(total, kTaskValues), [&](int64_t begin, int64_t end) {
    int64_t line = begin / line_length, column = begin % line_length;
    for (int64_t count; begin < end; begin += count, column = 0, ++line) {
      count = std::min(line_length - column, end - begin);
      body(line, column, count);
    }
  });
}

// Which scale and zero point belongs to each value of a tensor, seen as [outer, axis, inner].
class Granularity {
 public:
  Granularity(Sizes sizes, const Tensor& scale, const OptionalTensor& zero_point, int64_t axis,
              std::optional<int64_t> group_size)
      : scale_(scale), zero_point_(zero_point), is_grouped_(group_size) {
    check_float(scale, "scale");
    check_integer(zero_point, "zero_point");
    RKNN_CHECK(!zero_point || zero_point->numel() == 1 ||
                   std::ranges::equal(sizes_of(*zero_point), sizes_of(scale)),
               "expected zero_point to hold one value or have the shape of scale, ",
               to_string(sizes_of(scale)), ", got ", to_string(sizes_of(*zero_point)));
    for (int64_t size : sizes) length_ *= size;
    total_ = length_;
    if (scale.numel() == 1 && !group_size) return;

    const int64_t rank = sizes.size();
    RKNN_CHECK(axis >= -rank && axis < rank, "expected an axis of shape ", to_string(sizes),
               ", got ", axis);
    if (axis < 0) axis += rank;
    length_ = sizes[axis];
    for (int64_t size : sizes.subspan(axis + 1)) inner_ *= size;
    RKNN_CHECK(group_size.value_or(1) > 0, "expected a positive group_size, got ", *group_size);
    group_ = group_size.value_or(1);
    groups_ = length_ ? (length_ - 1) / group_ + 1 : 0;
    Shape expected = group_size ? Shape(sizes.begin(), sizes.end()) : Shape(rank, 1);
    expected[axis] = groups_;
    RKNN_CHECK(std::ranges::equal(sizes_of(scale), expected) ||
                   (!group_size && scale.dim() == 1 && scale.numel() == length_),
               "expected scale of shape ", to_string(group_size ? expected : Shape{length_}),
               " for axis ", axis, " of shape ", to_string(sizes), ", got ",
               to_string(sizes_of(scale)));
  }

  // Calls `kernel` on runs that cover both tensors, which are dense.
  template <class Kernel>
  void for_each_run(const Tensor& reals, const Tensor& stored, Range range, Kernel kernel) const {
    const Values<float> scales(scale_, scale_.numel(), "scale");
    const Values<int32_t> zero_points(zero_point_, scale_.numel(), "zero_point", range);
    const AffineRun whole{reals.data_ptr(),
                          dtype_of(reals, ""),
                          stored.data_ptr(),
                          dtype_of(stored, ""),
                          total_,
                          scales.data(),
                          zero_points.data(),
                          0,
                          0};
    const int64_t line_length = inner_ == 1 ? length_ : inner_;
    for_each_piece(total_, line_length, [&](int64_t line, int64_t column, int64_t count) {
      const int64_t start = line * line_length + column, entry = first_entry(line);
      AffineRun run = whole;
      run.reals = static_cast<uint8_t*>(run.reals) + start * size_of(run.real_dtype);
      run.stored = static_cast<uint8_t*>(run.stored) + start * size_of(run.stored_dtype);
      run.count = count;
      run.scales += entry;
      if (run.zero_points) run.zero_points += entry;
      run.first = column;
      run.group = inner_ == 1 ? group_ : is_grouped_ ? 1 : kWhole;
      kernel(run);
    });
  }

 private:
  // A line runs along the axis if that is innermost, and along `inner` otherwise.
  int64_t first_entry(int64_t line) const {
    if (inner_ == 1) return is_grouped_ ? line * groups_ : 0;
    const int64_t along = line % length_;
    return is_grouped_ ? (line / length_ * groups_ + along / group_) * inner_ : along;
  }

  const Tensor& scale_;
  const OptionalTensor& zero_point_;
  bool is_grouped_;
  int64_t total_, length_ = 1, inner_ = 1, group_ = kWhole, groups_ = 1;
};

DType stored_dtype_of(ScalarType type, bool has_bits) {
  const bool is_byte = type == ScalarType::Char || type == ScalarType::Byte;
  RKNN_CHECK(
      is_byte || (type == ScalarType::Short && !has_bits), "expected quantized values of ",
      has_bits ? "torch.int8 or torch.uint8 with bits" : "torch.int8, torch.uint8 or torch.int16",
      ", got ", to_string(type));
  return dtype_of(type, "");
}

// Calls move(bytes, nibbles, count) on pieces of both tensors. A row of nibbles starts a byte.
template <class Move>
void for_each_nibbles(const Tensor& bytes, const Tensor& nibbles, Move move) {
  const int64_t width = sizes_of(bytes).back(), length = width % 2 ? width : bytes.numel();
  auto* wide = static_cast<uint8_t*>(bytes.data_ptr());
  auto* narrow = static_cast<uint8_t*>(nibbles.data_ptr());
  const int64_t padded = round_up(length, 2);
  if (length == 0) return;
  for_each_piece(2 * nibbles.numel(), padded, [&](int64_t line, int64_t column, int64_t count) {
    move(wide + line * length + column, narrow + (line * padded + column) / 2,
         std::min(count, length - column));
  });
}

Tensor quantize(Tensor input, Tensor scale, OptionalTensor zero_point,
                std::optional<ScalarType> dtype, std::optional<int64_t> bits, int64_t axis,
                std::optional<int64_t> group_size) {
  float_dtype_of(input, "the input");
  const bool int4 = is_int4(bits, "bits");
  const bool from_zero_point = zero_point && zero_point->element_size() <= 2;
  Shape sizes(sizes_of(input).begin(), sizes_of(input).end());
  const Granularity granularity(sizes, scale, zero_point, axis, group_size);
  const DType stored = stored_dtype_of(
      dtype.value_or(from_zero_point ? zero_point->scalar_type() : ScalarType::Char),
      bits.has_value());
  RKNN_CHECK(!int4 || !sizes.empty(), "expected a dimension to pack 4-bit values along, got none");
  if (!input.is_cpu()) return checked(stored);

  const Tensor values = empty(sizes, stored);
  const Range range = range_of(stored, int4);
  const Affine& affine = active<Affine>();
  granularity.for_each_run(dense(input), values, range, [&](const AffineRun& run) {
    RKNN_CHECK(affine.quantize(run, range.low, range.high),
               "the input or its scale holds NaN, which no integer stands for");
  });
  if (!int4) return values;
  sizes.back() = ceil_div(sizes.back(), 2);
  const Tensor nibbles = empty(sizes, stored);
  for_each_nibbles(values, nibbles, affine.pack_nibbles);
  return nibbles;
}

Tensor dequantize(Tensor input, Tensor scale, OptionalTensor zero_point,
                  std::optional<ScalarType> dtype, std::optional<int64_t> bits, int64_t axis,
                  std::optional<int64_t> group_size, std::optional<int64_t> length) {
  const bool int4 = is_int4(bits, "bits");
  const DType stored = stored_dtype_of(input.scalar_type(), bits.has_value());
  const DType real = dtype_of(dtype.value_or(ScalarType::Float), "dtype");
  RKNN_CHECK(is_float(real), "expected dtype to be a float type, got ", to_string(real));
  Shape sizes(sizes_of(input).begin(), sizes_of(input).end());
  RKNN_CHECK(!int4 || !sizes.empty(), "expected a dimension of packed 4-bit values, got none");
  RKNN_CHECK(!length || (int4 && *length >= 0 && *length - *length / 2 == sizes.back()),
             "expected length only with 4 bits, and to fill the last dimension of shape ",
             to_string(sizes), ", got ", *length);
  if (int4) sizes.back() = length.value_or(2 * sizes.back());
  const Granularity granularity(sizes, scale, zero_point, axis, group_size);
  if (!input.is_cpu()) return checked(real);

  const Affine& affine = active<Affine>();
  const Tensor values = int4 ? empty(sizes, stored) : dense(input);
  if (int4) {
    for_each_nibbles(values, dense(input), [&](uint8_t* bytes, uint8_t* nibbles, int64_t count) {
      affine.unpack_nibbles(nibbles, bytes, count, stored == DType::kInt8);
    });
  }
  const Tensor output = empty(sizes, real);
  granularity.for_each_run(output, values, range_of(stored, int4), affine.dequantize);
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(rknn, m) {
  const std::string common =
      "Tensor input, Tensor scale, Tensor? zero_point=None, *, ScalarType? dtype=None, "
      "int? bits=None, int axis=-1, int? group_size=None";
  define_checked(m, "quantize", common);
  define_checked(m, "dequantize", common + ", SymInt? length=None");
}

STABLE_TORCH_LIBRARY_IMPL(rknn, CPU, m) {
  m.impl("quantize", TORCH_BOX(&quantize));
  m.impl("dequantize", TORCH_BOX(&dequantize));
}

STABLE_TORCH_LIBRARY_IMPL(rknn, Meta, m) {
  m.impl("_check_quantize", TORCH_BOX(&quantize));
  m.impl("_check_dequantize", TORCH_BOX(&dequantize));
}

}  // namespace rknn::binding
