// What matmul and qmatmul were asked for, and the checks of it that need no data.
#pragma once

#include <optional>

#include "binding/operator.h"

namespace rknn::binding {

// The keywords of both operators. matmul's b_scale is `scale`.
struct Request {
  bool is_affine = false;  // qmatmul
  std::optional<ScalarType> out_dtype{};
  bool trans_b = false;
  std::optional<Shape> b_shape{};
  int64_t ac_layout = 0;
  std::optional<int64_t> a_bits{}, b_bits{}, group_size{};
  OptionalTensor a_zero_point{}, b_zero_point{}, bias{}, scale{}, multiplier{}, shift{};
  OptionalTensor out_zero_point{};
  bool relu = false;
  std::optional<double> out_min{}, out_max{};

  const char* scale_name() const { return is_affine ? "scale" : "b_scale"; }
};

struct Problem {
  // Throws if the operators cannot serve the request.
  Problem(const Tensor& a, const Tensor& b, const Request& request);

  int64_t m, k, n;
  Shape batch;      // broadcast
  Shape out_sizes;  // in the normal layout
  DType a_dtype, b_dtype, out_dtype;
  bool a_is_int4, b_is_int4;
  bool is_native;
  std::optional<Packed> packed;

  Encoding encoding() const {
    return b_is_int4 ? Encoding::kInt4 : is_float(b_dtype) ? Encoding::kFloat16 : Encoding::kInt8;
  }
};

// Computes the result, in the normal layout, from an `a` in the normal layout.
Tensor multiply(const Tensor& a, const Tensor& b, const Request& request, const Problem& problem);

}  // namespace rknn::binding
