// A tensor as a batch of matrices.
#pragma once

#include <algorithm>

#include "binding/operator.h"
#include "core/threads.h"
#include "core/tiles.h"

namespace rknn::binding {

// The last two dimensions of a tensor, and where each matrix of its batch starts.
class Matrices {
 public:
  // A vector is one row. Copies the tensor only if neither of the two strides is 1.
  Matrices(const Tensor& source, bool transposed = false);

  int64_t count() const { return count_; }
  Sizes batch() const { return sizes_; }
  const Plain& first() const { return first_; }
  Plain operator[](int64_t index) const;

  // Calls body(index) for each matrix, on several threads if there are enough bytes.
  template <class Body>
  void for_each(Body body) const {
    const int64_t bytes = std::max<int64_t>(first_.rows * first_.columns * first_.element_bytes, 1);
    parallel_for(count_, even_grain(count_, ceil_div(1 << 17, bytes)),
                 [&](int64_t begin, int64_t end) {
                   for (int64_t index = begin; index < end; ++index) body(index);
                 });
  }

  // Throws, naming the argument, unless every value is in -8..7.
  void check_int4(const char* name) const;

 private:
  Tensor tensor_;
  Plain first_;
  int64_t count_ = 1;
  Shape sizes_, strides_;  // of the batch
};

[[noreturn]] void fail_int4_range(const char* name);

// The tensor itself if its last dimension has a stride of 1, else a copy where it has.
Tensor with_dense_rows(const Tensor& tensor, DType dtype);

}  // namespace rknn::binding
