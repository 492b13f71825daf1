// Scales, zero points and the like, read from tensors of any fitting dtype.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "binding/operator.h"

namespace rknn::binding {

struct Range {
  int64_t low = std::numeric_limits<int32_t>::min();
  int64_t high = std::numeric_limits<int32_t>::max();
};

// The values that an integer dtype holds.
Range range_of(DType dtype, bool int4 = false);

// These need no data. They throw, naming the argument, if it is given and is of another kind.
void check_integer(const OptionalTensor& tensor, const char* name);
void check_float(const OptionalTensor& tensor, const char* name);

// The only value of an integer tensor, or 0 if there is no tensor.
int32_t single_integer(const OptionalTensor& tensor, const char* name, Range range);

// `count` values: the tensor's in row-major order, or its only one repeated. Dense float32 and
// int32 are read in place. With no tensor, data() is null.
template <class T>
class Values {
 public:
  Values() = default;
  Values(const OptionalTensor& tensor, int64_t count, const char* name, Range range = {});

  const T* data() const {
    return tensor_ ? static_cast<const T*>(tensor_->data_ptr())
                   : (copy_.empty() ? nullptr : copy_.data());
  }

 private:
  OptionalTensor tensor_;
  std::vector<T> copy_;
};

}  // namespace rknn::binding
