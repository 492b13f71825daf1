// rknn::linear, the forward pass of a packed layer.
#include <optional>
#include <vector>

#include "binding/tensors.h"
#include "dispatch.h"

namespace rknn::binding {
namespace {

Tensor linear(Tensor input, Tensor weight, std::optional<Tensor> bias, int64_t out_features) {
  const DType dtype = float_dtype_of(input, "the input");
  const Packed packed = open_packed(weight);
  const int64_t n = packed.weights.n, k = packed.weights.k;
  const Sizes sizes = sizes_of(input);
  RKNN_CHECK(n == out_features, "expected a weight packed with ", out_features,
             " output features, got ", n);
  RKNN_CHECK(!sizes.empty() && sizes.back() == k, "expected an input whose last dimension is ", k,
             ", got shape ", to_string(sizes));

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

}  // namespace

// `out_features` is for the fake, which cannot read the header. Only the default overload has an
// autograd kernel; that is Python, and costs more than a small product.
STABLE_TORCH_LIBRARY_FRAGMENT(rknn, m) {
  m.def("linear(Tensor input, Tensor weight, Tensor? bias, int out_features) -> Tensor");
  m.def("linear.no_grad(Tensor input, Tensor weight, Tensor? bias, int out_features) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(rknn, CPU, m) {
  m.impl("linear", TORCH_BOX(&linear));
  m.impl("linear.no_grad", TORCH_BOX(&linear));
}

}  // namespace rknn::binding
