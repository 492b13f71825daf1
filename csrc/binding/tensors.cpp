#include "binding/tensors.h"

#include <sys/mman.h>

#include <algorithm>
#include <vector>

namespace rknn::binding {
namespace {

struct TypeEntry {
  ScalarType type;
  const char* name;
};

// The first entries follow the order of DType.
constexpr TypeEntry kTypes[] = {{ScalarType::Float, "float32"},     {ScalarType::Half, "float16"},
                                {ScalarType::BFloat16, "bfloat16"}, {ScalarType::Char, "int8"},
                                {ScalarType::Byte, "uint8"},        {ScalarType::Short, "int16"},
                                {ScalarType::Int, "int32"},         {ScalarType::Long, "int64"},
                                {ScalarType::Double, "float64"},    {ScalarType::Bool, "bool"}};

int64_t index_of(ScalarType type) {
  return std::ranges::find(kTypes, type, &TypeEntry::type) - kTypes;
}

// malloc maps a result this large afresh each time, and huge pages spare it most of its faults.
void request_huge_pages(const Tensor& tensor, int64_t bytes) {
  constexpr int64_t kFreshBytes = 32 << 20, kHugePageBytes = 2 << 20;
  if (bytes < kFreshBytes) return;
  const int64_t address = reinterpret_cast<intptr_t>(tensor.data_ptr());
  const int64_t start = round_up(address, kHugePageBytes);
  madvise(reinterpret_cast<void*>(start), address + bytes - start, MADV_HUGEPAGE);
}

}  // namespace

std::string to_string(Sizes sizes) {
  std::string text;
  for (int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string to_string(ScalarType type) {
  const int64_t index = index_of(type);
  return index < std::ssize(kTypes) ? std::string("torch.") + kTypes[index].name : toString(type);
}

std::string to_string(DType dtype) { return to_string(kTypes[int(dtype)].type); }

DType dtype_of(ScalarType type, const char* name) {
  const int64_t index = index_of(type);
  RKNN_CHECK(index <= int64_t(DType::kInt32), "expected ", name,
             " to be of a float or integer type of at most 32 bits, got ", to_string(type));
  return DType(index);
}

DType dtype_of(const Tensor& tensor, const char* name) {
  return dtype_of(tensor.scalar_type(), name);
}

DType float_dtype_of(const Tensor& tensor, const char* name) {
  const int64_t index = index_of(tensor.scalar_type());
  RKNN_CHECK(index <= int64_t(DType::kBFloat16), "expected ", name,
             " to be float32, float16 or bfloat16, got ", to_string(tensor.scalar_type()));
  return DType(index);
}

Tensor empty(Sizes sizes, DType dtype) {
  static const int32_t kCodes[] = {aoti_torch_dtype_float32(),  aoti_torch_dtype_float16(),
                                   aoti_torch_dtype_bfloat16(), aoti_torch_dtype_int8(),
                                   aoti_torch_dtype_uint8(),    aoti_torch_dtype_int16(),
                                   aoti_torch_dtype_int32()};
  thread_local std::vector<int64_t> strides;
  strides.assign(sizes.size(), 1);
  for (size_t i = sizes.size(); i-- > 1;) {
    RKNN_CHECK(!__builtin_mul_overflow(strides[i], std::max<int64_t>(sizes[i], 1), &strides[i - 1]),
               "a result of shape ", to_string(sizes), " is too large");
  }
  AtenTensorHandle handle;
  const auto error =
      aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), kCodes[int(dtype)],
                               aoti_torch_device_type_cpu(), -1, &handle);
  RKNN_CHECK(error == AOTI_TORCH_SUCCESS, "cannot allocate a result of shape ", to_string(sizes));
  Tensor tensor(handle);
  request_huge_pages(tensor, tensor.numel() * size_of(dtype));
  return tensor;
}

Tensor dense(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

Rows::Rows(const Tensor& source, DType dtype) : tensor(source) {
  const Sizes sizes = sizes_of(source);
  const auto strides = source.strides();
  const int64_t width = sizes.back();
  int64_t row_stride = width;
  bool regular = width <= 1 || strides.back() == 1;
  for (size_t i = sizes.size() - 1; i-- > 0;) {
    if (sizes[i] == 1) continue;
    if (count == 1) row_stride = strides[i];
    regular = regular && strides[i] == row_stride * count;
    count *= sizes[i];
  }
  if (!regular) tensor = dense(source);
  matrix = {tensor.data_ptr(), dtype, regular ? row_stride : width};
}

void check_flat(const Tensor& tensor) {
  RKNN_CHECK(
      tensor.scalar_type() == ScalarType::Char && tensor.dim() == 1 && tensor.is_contiguous(),
      "expected a packed tensor, which is flat, contiguous int8, got ",
      to_string(tensor.scalar_type()), " of shape ", to_string(sizes_of(tensor)));
}

Packed open_packed(const Tensor& tensor) {
  check_flat(tensor);
  return rknn::open_packed(tensor.data_ptr(), tensor.numel());
}

}  // namespace rknn::binding
