// Between torch's stable tensors and the core's plain views.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <span>
#include <string>

#include "core/gemm.h"

namespace rknn::binding {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Sizes = std::span<const int64_t>;

inline Sizes sizes_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.data(), sizes.size()};
}

// As Python prints them: "[2, 3]" and "torch.float32".
std::string to_string(Sizes sizes);
std::string to_string(ScalarType type);
std::string to_string(DType dtype);

// These throw, naming the argument, if the core has no such type.
DType dtype_of(ScalarType type, const char* name);
DType dtype_of(const Tensor& tensor, const char* name);
DType float_dtype_of(const Tensor& tensor, const char* name);

// A contiguous CPU tensor, without a trip through the dispatcher.
Tensor empty(Sizes sizes, DType dtype);

// The tensor itself if it is contiguous, else a copy that is.
Tensor dense(const Tensor& tensor);

// A tensor as rows of its last dimension. It is copied only if one stride cannot describe them.
struct Rows {
  Rows(const Tensor& source, DType dtype);

  Tensor tensor;
  int64_t count = 1;
  ConstMatrix matrix;
};

// Checks the dtype and the shape of a packed tensor, and reads no data.
void check_flat(const Tensor& tensor);

// Checks the dtype, the shape and the header.
Packed open_packed(const Tensor& tensor);

}  // namespace rknn::binding
