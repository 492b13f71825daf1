// rknn::matmul and rknn::qmatmul.
#include "binding/layout.h"
#include "binding/problem.h"

namespace rknn::binding {
namespace {

constexpr int64_t kCellBytes = 16;  // of native C, on every chip

Tensor serve(const Tensor& a, const Tensor& b, const Request& request) {
  const Problem problem(a, b, request);
  if (!a.is_cpu()) {
    return checked(problem.out_dtype,
                   {problem.k, problem.n, int64_t(problem.encoding()), problem.packed.has_value()});
  }
  if (!problem.is_native) return multiply(a, b, request, problem);
  const Tensor rows = from_tiles(a, problem.m, problem.k, 0, problem.a_is_int4, false);
  const int64_t cell = kCellBytes / size_of(problem.out_dtype);
  return to_tiles(multiply(rows, b, request, problem), 0, cell, cell, 0, false);
}

Tensor matmul(Tensor a, Tensor b, std::optional<ScalarType> out_dtype, bool trans_b,
              std::optional<Shape> b_shape, int64_t ac_layout, std::optional<int64_t> a_bits,
              std::optional<int64_t> b_bits, OptionalTensor b_scale, OptionalTensor b_zero_point,
              std::optional<int64_t> group_size) {
  return serve(a, b,
               {.out_dtype = out_dtype,
                .trans_b = trans_b,
                .b_shape = std::move(b_shape),
                .ac_layout = ac_layout,
                .a_bits = a_bits,
                .b_bits = b_bits,
                .group_size = group_size,
                .b_zero_point = std::move(b_zero_point),
                .scale = std::move(b_scale)});
}

Tensor qmatmul(Tensor a, Tensor b, std::optional<ScalarType> out_dtype, bool trans_b,
               std::optional<Shape> b_shape, int64_t ac_layout, OptionalTensor a_zero_point,
               OptionalTensor b_zero_point, OptionalTensor bias, OptionalTensor scale,
               OptionalTensor multiplier, OptionalTensor shift, OptionalTensor out_zero_point,
               bool relu, std::optional<double> out_min, std::optional<double> out_max) {
  return serve(a, b,
               {true,
                out_dtype,
                trans_b,
                std::move(b_shape),
                ac_layout,
                {},
                {},
                {},
                std::move(a_zero_point),
                std::move(b_zero_point),
                std::move(bias),
                std::move(scale),
                std::move(multiplier),
                std::move(shift),
                std::move(out_zero_point),
                relu,
                out_min,
                out_max});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(rknn, m) {
  const std::string common =
      "Tensor a, Tensor b, *, ScalarType? out_dtype=None, bool trans_b=False, "
      "SymInt[]? b_shape=None, int ac_layout=0, ";
  define_checked(m, "matmul",
                 common +
                     "int? a_bits=None, int? b_bits=None, Tensor? b_scale=None, "
                     "Tensor? b_zero_point=None, int? group_size=None");
  define_checked(m, "qmatmul",
                 common +
                     "Tensor? a_zero_point=None, Tensor? b_zero_point=None, Tensor? bias=None, "
                     "Tensor? scale=None, Tensor? multiplier=None, Tensor? shift=None, "
                     "Tensor? out_zero_point=None, bool relu=False, float? out_min=None, "
                     "float? out_max=None");
}

STABLE_TORCH_LIBRARY_IMPL(rknn, CPU, m) {
  m.impl("matmul", TORCH_BOX(&matmul));
  m.impl("qmatmul", TORCH_BOX(&qmatmul));
}

STABLE_TORCH_LIBRARY_IMPL(rknn, Meta, m) {
  m.impl("_check_matmul", TORCH_BOX(&matmul));
  m.impl("_check_qmatmul", TORCH_BOX(&qmatmul));
}

}  // namespace rknn::binding
