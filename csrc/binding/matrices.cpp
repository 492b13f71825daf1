#include "binding/matrices.h"

namespace rknn::binding {

Matrices::Matrices(const Tensor& source, bool transposed) : tensor_(source) {
  const int64_t rank = source.dim();
  const auto is_unit = [&](int64_t dim) {
    return dim < 0 || source.size(dim) <= 1 || source.stride(dim) == 1;
  };
  if (!is_unit(rank - 1) && (rank == 1 || !is_unit(rank - 2))) tensor_ = dense(source);
  const Sizes sizes = sizes_of(tensor_);
  const auto strides = tensor_.strides();
  first_ = {static_cast<uint8_t*>(tensor_.data_ptr()),
            int64_t(tensor_.element_size()),
            rank > 1 ? sizes[rank - 2] : 1,
            sizes[rank - 1],
            rank > 1 ? strides[rank - 2] : 0,
            strides[rank - 1]};
  if (transposed) {
    std::swap(first_.rows, first_.columns);
    std::swap(first_.row_stride, first_.column_stride);
  }
  if (first_.columns <= 1) first_.column_stride = 1;
  if (first_.column_stride != 1) first_.row_stride = 1;
  for (int64_t dim = 0; dim < rank - 2; ++dim) {
    sizes_.push_back(sizes[dim]);
    strides_.push_back(first_.data ? strides[dim] : 0);
    count_ *= sizes[dim];
  }
}

Plain Matrices::operator[](int64_t index) const {
  Plain matrix = first_;
  for (size_t dim = sizes_.size(); index > 0 && dim-- > 0; index /= sizes_[dim]) {
    matrix.data += index % sizes_[dim] * strides_[dim] * matrix.element_bytes;
  }
  return matrix;
}

void Matrices::check_int4(const char* name) const {
  if (tensor_.numel() == 0) return;
  for_each([&](int64_t index) {
    if (!active<Tiler>().fits_int4((*this)[index])) fail_int4_range(name);
  });
}

void fail_int4_range(const char* name) {
  fail("expected the int4 values of ", name, " to be from -8 to 7, got one out of range");
}

Tensor with_dense_rows(const Tensor& tensor, DType dtype) {
  const int64_t last = tensor.dim() - 1;
  if (tensor.size(last) <= 1 || tensor.stride(last) == 1 || tensor.numel() == 0) return tensor;
  if (last == 0 || tensor.stride(last - 1) != 1) return dense(tensor);
  const Matrices matrices(tensor);
  Tensor copy = empty(sizes_of(tensor), dtype);
  const Matrices copies(copy);
  matrices.for_each(
      [&](int64_t index) { active<Tiler>().transpose(matrices[index], copies[index].data); });
  return copy;
}

}  // namespace rknn::binding
