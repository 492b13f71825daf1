// The forward passes of a packed layer and of a stack of packed experts.
#include <optional>
#include <vector>

#include "binding/tensors.h"
#include "dispatch.h"

namespace rknn::binding {
namespace {

void check_shapes(const Packed& packed, Sizes input_sizes, int64_t out_features) {
  RKNN_CHECK(packed.weights.n == out_features, "expected a weight packed with ", out_features,
             " output features, got ", packed.weights.n);
  RKNN_CHECK(!input_sizes.empty() && input_sizes.back() == packed.weights.k,
             "expected an input whose last dimension is ", packed.weights.k, ", got shape ",
             to_string(input_sizes));
}

Tensor linear(Tensor input, Tensor weight, std::optional<Tensor> bias, int64_t out_features) {
  const DType dtype = float_dtype_of(input, "the input");
  const Packed packed = open_packed(weight);
  const int64_t n = out_features;
  const Sizes sizes = sizes_of(input);
  check_shapes(packed, sizes, n);

  std::vector<int64_t> out_sizes(sizes.begin(), sizes.end());
  out_sizes.back() = n;
  Tensor output = empty(out_sizes, dtype);
  const Rows rows(input, dtype);
  Gemm gemm = linear_gemm(packed, rows.count, rows.matrix, {output.data_ptr(), dtype, n});
  if (bias) {
    RKNN_CHECK(bias->dim() == 1 && bias->numel() == n, "expected a bias of shape [", n, "], got ",
               to_string(sizes_of(*bias)));
    bias = dense(*bias);
    gemm.epilogue.bias = {bias->data_ptr(), float_dtype_of(*bias, "the bias")};
  }
  run({&gemm, 1});
  return output;
}

// Row i meets the packed matrix weights[groups[i]]. Each run of one group is a product, so rows
// sorted by group read each matrix once.
Tensor grouped_linear(Tensor input, Tensor weights, Tensor groups, int64_t out_features) {
  const DType dtype = float_dtype_of(input, "the input");
  RKNN_CHECK(
      weights.scalar_type() == ScalarType::Char && weights.dim() == 2 && weights.is_contiguous(),
      "expected a stack of packed matrices, which is contiguous 2-D int8, got ",
      to_string(weights.scalar_type()), " of shape ", to_string(sizes_of(weights)));
  RKNN_CHECK(input.dim() == 2 && groups.dim() == 1 && groups.numel() == input.size(0) &&
                 groups.scalar_type() == ScalarType::Long,
             "expected a 2-D input and an int64 group for each row, got ",
             to_string(sizes_of(input)), " and ", to_string(groups.scalar_type()), " of shape ",
             to_string(sizes_of(groups)));
  const int64_t count = weights.size(0), blob_bytes = weights.size(1), m = input.size(0);
  const int64_t out_sizes[] = {m, out_features};
  Tensor output = empty(out_sizes, dtype);
  input = dense(input);
  groups = dense(groups);

  const auto row = [](const Tensor& matrix, int64_t index) {
    return static_cast<char*>(matrix.data_ptr()) + index * matrix.size(1) * matrix.element_size();
  };
  const auto* group_of = static_cast<const int64_t*>(groups.data_ptr());
  std::vector<Gemm> gemms;
  for (int64_t start = 0, stop = 0; start < m; start = stop) {
    const int64_t group = group_of[start];
    RKNN_CHECK(group >= 0 && group < count, "expected groups below ", count, ", got ", group);
    while (stop < m && group_of[stop] == group) ++stop;
    const Packed packed = rknn::open_packed(row(weights, group), blob_bytes);
    check_shapes(packed, sizes_of(input), out_features);
    gemms.push_back(linear_gemm(packed, stop - start, {row(input, start), dtype, input.size(1)},
                                {row(output, start), dtype, out_features}));
  }
  run(gemms);
  return output;
}

}  // namespace

// `out_features` is for the fake, which cannot read the header. Only the default overload has an
// autograd kernel; that is Python, and costs more than a small product.
STABLE_TORCH_LIBRARY_FRAGMENT(rknn, m) {
  m.def("linear(Tensor input, Tensor weight, Tensor? bias, int out_features) -> Tensor");
  m.def("linear.no_grad(Tensor input, Tensor weight, Tensor? bias, int out_features) -> Tensor");
  m.def("grouped_linear(Tensor input, Tensor weights, Tensor groups, int out_features) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(rknn, CPU, m) {
  m.impl("linear", TORCH_BOX(&linear));
  m.impl("linear.no_grad", TORCH_BOX(&linear));
  m.impl("grouped_linear", TORCH_BOX(&grouped_linear));
}

}  // namespace rknn::binding
