#include "binding/values.h"

#include <algorithm>

namespace rknn::binding {
namespace {

// Calls `body` with a typed pointer to the data. False if the tensor is not of an integer type.
template <class Body>
bool with_integers(const Tensor& tensor, Body body) {
  const auto as = [&]<class T>(T) {
    body(static_cast<const T*>(tensor.data_ptr()));
    return true;
  };
  const ScalarType type = tensor.scalar_type();
  return type == ScalarType::Char    ? as(int8_t{})
         : type == ScalarType::Byte  ? as(uint8_t{})
         : type == ScalarType::Short ? as(int16_t{})
         : type == ScalarType::Int   ? as(int32_t{})
                                     : type == ScalarType::Long && as(int64_t{});
}

template <class T>
void check_range(const T* values, int64_t count, const char* name, Range range) {
  using Limits = std::numeric_limits<T>;
  if (Limits::min() >= range.low && Limits::max() <= range.high) return;
  T lowest = Limits::max(), highest = Limits::min();
  for (int64_t i = 0; i < count; ++i) {
    lowest = std::min(lowest, values[i]);
    highest = std::max(highest, values[i]);
  }
  RKNN_CHECK(lowest >= range.low && highest <= range.high, "expected ", name, " from ", range.low,
             " to ", range.high, ", got ", int64_t{lowest < range.low ? lowest : highest});
}

}  // namespace

Range range_of(DType dtype, bool int4) {
  const int64_t count = int4 ? 16 : int64_t{1} << 8 * size_of(dtype);
  return dtype == DType::kUInt8 ? Range{0, count - 1} : Range{-count / 2, count / 2 - 1};
}

void check_integer(const OptionalTensor& tensor, const char* name) {
  RKNN_CHECK(!tensor || with_integers(*tensor, [](auto) {}), "expected ", name,
             " to be an integer tensor, got ", to_string(tensor->scalar_type()));
}

void check_float(const OptionalTensor& tensor, const char* name) {
  if (!tensor) return;
  const ScalarType type = tensor->scalar_type();
  RKNN_CHECK(type == ScalarType::Float || type == ScalarType::Half ||
                 type == ScalarType::BFloat16 || type == ScalarType::Double,
             "expected ", name, " to be a float tensor, got ", to_string(type));
}

int32_t single_integer(const OptionalTensor& tensor, const char* name, Range range) {
  if (!tensor) return 0;
  int32_t value = 0;
  with_integers(*tensor, [&](const auto* values) {
    check_range(values, 1, name, range);
    value = *values;
  });
  return value;
}

template <class T>
Values<T>::Values(const OptionalTensor& tensor, int64_t count, const char* name, Range range) {
  if (!tensor || count == 0) return;
  const int64_t given = tensor->numel();
  if constexpr (std::is_same_v<T, float>) {
    const bool convert = tensor->scalar_type() != ScalarType::Float;
    tensor_ = dense(convert ? torch::stable::to(*tensor, ScalarType::Float) : *tensor);
  } else {
    const Tensor source = dense(*tensor);
    const bool convert = source.scalar_type() != ScalarType::Int;
    with_integers(source, [&](const auto* values) {
      check_range(values, given, name, range);
      if (convert) copy_.assign(values, values + given);
    });
    if (!convert) tensor_ = source;
  }
  if (given == count) return;
  copy_ = std::vector<T>(count, data()[0]);
  tensor_.reset();
}

template class Values<float>;
template class Values<int32_t>;

}  // namespace rknn::binding
