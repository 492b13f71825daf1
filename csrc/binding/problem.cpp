#include "binding/problem.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "binding/packed_b.h"
#include "binding/values.h"

namespace rknn::binding {
namespace {

struct Element {
  ScalarType type;
  bool is_int4 = false;

  bool operator==(const Element&) const = default;
  std::string name() const { return is_int4 ? "int4" : to_string(type); }
};

struct MatmulType {
  Element a, b;
  std::vector<ScalarType> outputs;  // the first is the default
};

const std::vector<MatmulType>& matmul_types() {
  using enum ScalarType;
  constexpr Element kInt4{Char, true};
  static const std::vector<MatmulType> kTypes = {
      {{Half}, {Half}, {Half, Float}}, {{Half}, {Char}, {Half, Float}},
      {{Char}, {Char}, {Int}},         {{Half}, kInt4, {Half, Float, BFloat16}},
      {{Char}, kInt4, {Int, Half}},    {kInt4, kInt4, {Int, Short}},
      {{Float}, {Float}, {Float}},     {{BFloat16}, {BFloat16}, {BFloat16}}};
  return kTypes;
}

bool is_byte(ScalarType type) { return type == ScalarType::Char || type == ScalarType::Byte; }
bool is_narrow(ScalarType type) { return is_byte(type) || type == ScalarType::Short; }

template <class Items, class Name>
std::string listed(const Items& items, Name name) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + name(item);
  return text;
}

ScalarType matmul_output(Element a, Element b, std::optional<ScalarType> wanted) {
  for (const MatmulType& type : matmul_types()) {
    if (type.a != a || type.b != b) continue;
    RKNN_CHECK(!wanted || std::ranges::count(type.outputs, *wanted), "expected out_dtype of ",
               a.name(), " x ", b.name(), " to be one of ",
               listed(type.outputs, [](ScalarType output) { return to_string(output); }), "; got ",
               to_string(*wanted), is_byte(a.type) ? " (qmatmul has scaled outputs)" : "");
    return wanted.value_or(type.outputs[0]);
  }
  const auto pair = [](const MatmulType& type) { return type.a.name() + " x " + type.b.name(); };
  fail("unsupported dtype pair ", pair({a, b, {}}), ": expected one of ",
       listed(matmul_types(), pair));
}

ScalarType qmatmul_output(Element a, Element b, const Request& request) {
  RKNN_CHECK(is_byte(a.type) && is_byte(b.type), "unsupported dtype pair ", a.name(), " x ",
             b.name(), ": expected torch.uint8 or torch.int8 for each");
  if (request.out_dtype) return *request.out_dtype;
  if (!request.out_zero_point) return request.scale ? ScalarType::Float : ScalarType::Int;
  const ScalarType type = request.out_zero_point->scalar_type();
  return is_narrow(type) ? type : a.type;
}

Element element_of(ScalarType type, std::optional<int64_t> bits, const char* name) {
  const bool int4 = is_int4(bits, name);
  RKNN_CHECK(!bits || type == ScalarType::Char, "expected ", name, " only with torch.int8, got ",
             to_string(type));
  return {type, int4};
}

// Native A as [..., M, K]. Its padding is no part of K.
Shape normal_sizes(const Tensor& a, bool int4, int64_t k) {
  const Sizes native = sizes_of(a);
  const int64_t rank = native.size(), cell_bytes = native.back() * a.element_size();
  RKNN_CHECK(rank >= 3 && (cell_bytes == 8 || cell_bytes == 16),
             "expected a native A of shape [..., cells, M, 8 or 16 bytes], got ",
             to_string(native));
  const int64_t stored = (native[rank - 3] * native.back()) << int4;
  Shape sizes(native.begin(), native.end() - 3);
  sizes.insert(sizes.end(), {native[rank - 2], stored >= k && stored - k < 64 ? k : stored});
  return sizes;
}

Sizes batch_of(Sizes sizes) { return sizes.first(std::max<size_t>(sizes.size(), 2) - 2); }

Shape broadcast(Sizes a, Sizes b) {
  Shape batch(std::max(a.size(), b.size()));
  for (size_t back = 1; back <= batch.size(); ++back) {
    const int64_t left = back <= a.size() ? a[a.size() - back] : 1;
    const int64_t right = back <= b.size() ? b[b.size() - back] : 1;
    RKNN_CHECK(left == right || left == 1 || right == 1, "the batch dimensions of a, ",
               to_string(a), ", and of b, ", to_string(b), ", do not broadcast");
    batch[batch.size() - back] = left == 1 ? right : left;
  }
  return batch;
}

void check_single(const OptionalTensor& tensor, const char* name) {
  check_integer(tensor, name);
  RKNN_CHECK(!tensor || tensor->numel() == 1, "expected ", name, " to hold one value, got shape ",
             to_string(sizes_of(*tensor)));
}

void check_columns(const OptionalTensor& tensor, const char* name, const Request& request,
                   const Problem& problem) {
  if (!tensor) return;
  const Sizes sizes = sizes_of(*tensor);
  if (request.group_size) {
    const int64_t groups = problem.k ? (problem.k - 1) / *request.group_size + 1 : 0;
    const Shape expected = request.trans_b ? Shape{problem.n, groups} : Shape{groups, problem.n};
    RKNN_CHECK(std::ranges::equal(sizes, expected), "expected ", name, " of shape ",
               to_string(expected), " for groups of ", *request.group_size, ", got ",
               to_string(sizes));
    return;
  }
  const bool is_row = !sizes.empty() && sizes.back() == problem.n;
  const bool is_column = request.trans_b && sizes.size() == 2 && sizes[0] == problem.n;
  RKNN_CHECK(tensor->numel() == 1 || (tensor->numel() == problem.n && (is_row || is_column)),
             "expected ", name, " to hold one value, or one for each of ", problem.n,
             " columns, got shape ", to_string(sizes));
}

void check_weight_scales(const Request& request, const Problem& problem) {
  const bool is_scaled = request.scale || request.b_zero_point;
  RKNN_CHECK(!is_scaled || !is_float(problem.b_dtype),
             "expected b_scale and b_zero_point only with an integer b, got ",
             to_string(problem.b_dtype));
  RKNN_CHECK(!request.scale || is_float(problem.out_dtype),
             "expected b_scale only with a float result, got ", to_string(problem.out_dtype),
             " (qmatmul has scaled outputs)");
  RKNN_CHECK(!request.group_size || (request.scale && *request.group_size > 0),
             "expected group_size to be positive and to come with b_scale, got ",
             *request.group_size);
}

void check_output_stage(const Request& request, const Problem& problem) {
  const bool to_float = is_float(problem.out_dtype);
  RKNN_CHECK(!(request.scale && (request.multiplier || request.shift)),
             "expected either scale, or multiplier and shift; got both");
  RKNN_CHECK(!request.shift || request.multiplier, "expected a multiplier with shift, got none");
  RKNN_CHECK(!to_float || (request.scale && !request.out_zero_point),
             "expected scale, and no out_zero_point, for a result of ",
             to_string(problem.out_dtype));
  const double low = request.out_min.value_or(-INFINITY), high = request.out_max.value_or(INFINITY);
  RKNN_CHECK(low <= high, "expected out_min of at most out_max, got ", low, " and ", high);
  RKNN_CHECK(to_float || (low == std::floor(low) && high == std::floor(high)),
             "expected whole bounds for an integer result, got ", low, " and ", high);
}

// A value less its zero point is at most 255 in size; int8 with none, at most 128.
void check_depth(const Request& request, const Problem& problem) {
  const auto largest = [](DType dtype, const OptionalTensor& zero_point) {
    return dtype == DType::kUInt8 || zero_point ? 255 : 128;
  };
  const int64_t limit = Range{}.high / (largest(problem.a_dtype, request.a_zero_point) *
                                        largest(problem.b_dtype, request.b_zero_point));
  RKNN_CHECK(is_float(problem.a_dtype) || problem.k <= limit, "expected K of at most ", limit,
             ", so that sums fit int32, got ", problem.k);
}

void check_parameters(const Request& request, const Problem& problem) {
  request.is_affine ? check_output_stage(request, problem) : check_weight_scales(request, problem);
  check_single(request.a_zero_point, "a_zero_point");
  check_single(request.out_zero_point, "out_zero_point");
  check_float(request.scale, request.scale_name());
  check_columns(request.scale, request.scale_name(), request, problem);
  for (const auto& [tensor, name] : {std::pair{&request.b_zero_point, "b_zero_point"},
                                     {&request.bias, "bias"},
                                     {&request.multiplier, "multiplier"},
                                     {&request.shift, "shift"}}) {
    check_integer(*tensor, name);
    check_columns(*tensor, name, request, problem);
  }
  check_depth(request, problem);
}

ScalarType scalar_type_of(const Header& header) {
  const DType dtype = source_dtype(header);
  if (is_float(dtype)) return ScalarType::Half;
  return dtype == DType::kInt8 ? ScalarType::Char : ScalarType::Byte;
}

}  // namespace

Problem::Problem(const Tensor& a, const Tensor& b, const Request& request) {
  RKNN_CHECK(a.dim() > 0 && b.dim() > 0, "expected a and b to have a dimension, got shapes ",
             to_string(sizes_of(a)), " and ", to_string(sizes_of(b)));
  RKNN_CHECK(request.ac_layout == 0 || request.ac_layout == 1,
             "expected ac_layout to be 0 (normal) or 1 (native), got ", request.ac_layout);
  is_native = request.ac_layout == 1;

  // A vector of K values may start with any bytes. Only an empty packed B can be that short.
  const bool may_be_vector = b.numel() == sizes_of(a).back() && b.numel() != sizeof(Header);
  if (request.b_shape || (!may_be_vector && has_packed_header(b))) {
    packed = open_packed_b(b, request.b_shape, request.trans_b);
  }
  const Element left = element_of(a.scalar_type(), request.a_bits, "a_bits");
  Element right = element_of(packed ? scalar_type_of(packed->header) : b.scalar_type(),
                             request.b_bits, "b_bits");
  Sizes b_sizes = sizes_of(b);
  std::array<int64_t, 2> packed_sizes;
  if (packed) {
    right.is_int4 = packed->header.encoding == Encoding::kInt4;
    RKNN_CHECK(!request.b_bits || right.is_int4 == (request.b_bits == 4),
               "expected a b packed with ", *request.b_bits, " bits, got ", right.name());
    packed_sizes[request.trans_b] = packed->weights.k;
    packed_sizes[!request.trans_b] = packed->weights.n;
    b_sizes = packed_sizes;
  }

  const int64_t b_rank = b_sizes.size();
  k = b_sizes[b_rank == 1 ? 0 : b_rank - 2 + request.trans_b];
  n = b_rank == 1 ? 1 : b_sizes[b_rank - 1 - request.trans_b];
  RKNN_CHECK(!is_native || b_rank > 1, "expected a matrix for b with the native layout, got shape ",
             to_string(b_sizes));
  const Shape converted_sizes = is_native ? normal_sizes(a, left.is_int4, k) : Shape{};
  const Sizes a_sizes = is_native ? converted_sizes : sizes_of(a);
  RKNN_CHECK(a_sizes.back() == k, "mismatched K: a of shape ", to_string(a_sizes), " has ",
             a_sizes.back(), ", and b of shape ", to_string(b_sizes), " has ", k,
             b_rank == 1 ? " (a trace knows a packed b only by b_shape)" : "");
  m = a_sizes.size() == 1 ? 1 : a_sizes[a_sizes.size() - 2];
  out_sizes.reserve(std::max(a_sizes.size(), b_sizes.size()));
  out_sizes = batch = broadcast(batch_of(a_sizes), batch_of(b_sizes));
  if (a_sizes.size() > 1) out_sizes.push_back(m);
  if (b_rank > 1) out_sizes.push_back(n);

  out_dtype = dtype_of(request.is_affine ? qmatmul_output(left, right, request)
                                         : matmul_output(left, right, request.out_dtype),
                       "the result");
  a_dtype = dtype_of(left.type, "a");
  b_dtype = dtype_of(right.type, "b");
  a_is_int4 = left.is_int4;
  b_is_int4 = right.is_int4;
  check_parameters(request, *this);
}

}  // namespace rknn::binding
