// rknn::embedding, and the operators behind torch_rknn/packing.py.
#include <algorithm>
#include <optional>
#include <sstream>
#include <tuple>
#include <vector>

#include "binding/control.h"
#include "binding/tensors.h"
#include "quantize/weights.h"

namespace rknn::binding {
namespace {

FloatWeights float_weights(const Tensor& weight) {
  const DType dtype = float_dtype_of(weight, "the weight");
  const Sizes sizes = sizes_of(weight);
  RKNN_CHECK(sizes.size() == 2, "expected a weight of shape [n, k], got ", to_string(sizes));
  return {weight.data_ptr(), dtype, sizes[0], sizes[1], weight.stride(0), weight.stride(1)};
}

template <class T>
T* elements(const Tensor& tensor, ScalarType type, int64_t count, const char* name) {
  RKNN_CHECK(tensor.scalar_type() == type && tensor.numel() == count && tensor.is_contiguous(),
             "expected ", name, " to be ", count, " contiguous values of ", to_string(type),
             ", got ", to_string(tensor.scalar_type()), " of shape ", to_string(sizes_of(tensor)));
  return static_cast<T*>(tensor.data_ptr());
}

// A Linear's, in the neutral tiling, with no rotation yet.
Header linear_header(int64_t n, int64_t k, int64_t encoding, bool float_activations) {
  RKNN_CHECK(n == int32_t(n) && k == int32_t(k), "a weight of shape [", n, ", ", k,
             "] is too large");
  Header header;
  header.encoding = Encoding(encoding);
  const bool integer = header.encoding == Encoding::kInt8 || header.encoding == Encoding::kStepped4;
  RKNN_CHECK(integer || (header.encoding == Encoding::kFloat16 && float_activations),
             "no scheme has encoding ", encoding, " with these activations");
  RKNN_CHECK(float_activations || k <= kMaxIntegerK, "expected at most ", kMaxIntegerK,
             " input features, so that sums fit int32, got ", k, ": use w8a16 or w4a16");
  header.flags = Header::kChannelScales | (integer ? Header::kInputScales : 0) |
                 (float_activations ? Header::kFloatActivations : 0);
  header.n = n;
  header.k = k;
  header.tiling = packed_tiling(neutral_chip(), header.encoding);
  return header;
}

// Checks that the tensor is a Linear's weight, rather than a bare operand.
Packed open_linear(const Tensor& weight) {
  const Packed packed = open_packed(weight);
  const Header& header = packed.header;
  const Header expected = linear_header(header.n, header.k, int(header.encoding),
                                        header.flags & Header::kFloatActivations);
  RKNN_CHECK(header.flags == expected.flags, "expected a Linear's packed weight, with flags ",
             int(expected.flags), ", got flags ", int(header.flags));
  return packed;
}

void column_energies(Tensor weight, Tensor out) {
  const FloatWeights source = float_weights(weight);
  rknn::column_energies(source, elements<double>(out, ScalarType::Double, source.k, "out"));
}

Tensor pack_weight(Tensor weight, int64_t encoding, bool float_activations,
                   std::optional<Tensor> input_scales, int64_t rotation,
                   std::optional<Tensor> feedback) {
  const FloatWeights source = float_weights(weight);
  Header header = linear_header(source.n, source.k, encoding, float_activations);
  header.rotation = rotation;
  const bool rotated = header.flags & Header::kInputScales;
  RKNN_CHECK(input_scales.has_value() == rotated && (header.rotation != 0) == rotated,
             "expected input scales and a rotation for integer weights, and neither for fp16");
  const int64_t bytes = packed_bytes(header), padded_k = round_up(source.k, kGroupK);
  Tensor blob = empty({&bytes, 1}, DType::kInt8);
  const Packed target = create_packed(header, blob.data_ptr());
  if (rotated) {
    std::copy_n(elements<float>(*input_scales, ScalarType::Float, padded_k, "input_scales"),
                padded_k, target.input_scales);
  }
  quantize_weights(
      source,
      feedback ? elements<float>(*feedback, ScalarType::Float, padded_k * padded_k, "feedback")
               : nullptr,
      target);
  for (int64_t channel = 0; channel < source.n; ++channel) {
    RKNN_CHECK(__builtin_isfinite(target.channel_scales[channel]), "row ", channel,
               " of the weight is too large: its scale does not fit float32");
  }
  return blob;
}

std::tuple<int64_t, int64_t, int64_t, bool> read_header(Tensor weight) {
  const Header header = open_linear(weight).header;
  return {header.n, header.k, int(header.encoding), header.flags & Header::kFloatActivations};
}

std::vector<int64_t> channels_of(const Tensor& indices, int64_t n) {
  const ScalarType type = indices.scalar_type();
  RKNN_CHECK(type == ScalarType::Long || type == ScalarType::Int,
             "expected indices of torch.int64 or torch.int32, got ", to_string(type));
  const Tensor flat = dense(indices);
  const auto copied = [&](const auto* data) {
    return std::vector<int64_t>(data, data + flat.numel());
  };
  std::vector<int64_t> channels = type == ScalarType::Long
                                      ? copied(static_cast<const int64_t*>(flat.data_ptr()))
                                      : copied(static_cast<const int32_t*>(flat.data_ptr()));
  for (int64_t channel : channels) {
    RKNN_CHECK(channel >= 0 && channel < n, "index out of range: expected 0 to ", n - 1, ", got ",
               channel);
  }
  return channels;
}

Tensor embedding(Tensor indices, Tensor weight, int64_t embedding_dim, ScalarType type) {
  const Packed packed = open_linear(weight);
  RKNN_CHECK(packed.weights.k == embedding_dim, "expected a table packed with rows of ",
             embedding_dim, ", got ", packed.weights.k);
  RKNN_CHECK(type == ScalarType::Float || type == ScalarType::Half || type == ScalarType::BFloat16,
             "expected dtype to be float32, float16 or bfloat16, got ", to_string(type));
  const DType dtype = type == ScalarType::Float  ? DType::kFloat32
                      : type == ScalarType::Half ? DType::kFloat16
                                                 : DType::kBFloat16;
  const std::vector<int64_t> channels = channels_of(indices, packed.weights.n);
  const Sizes index_sizes = sizes_of(indices);
  std::vector<int64_t> sizes(index_sizes.begin(), index_sizes.end());
  sizes.push_back(embedding_dim);
  Tensor output = empty(sizes, dtype);
  dequantize_weights(packed, channels, {output.data_ptr(), dtype, embedding_dim});
  return output;
}

}  // namespace

// The argument is "n k encoding float_activations".
RKNN_CONTROL(packed_size) {
  int64_t n = -1, k = -1, encoding = -1;
  bool float_activations = false;
  std::istringstream(argument) >> n >> k >> encoding >> float_activations;
  return std::to_string(packed_bytes(linear_header(n, k, encoding, float_activations)));
}

STABLE_TORCH_LIBRARY_FRAGMENT(rknn, m) {
  m.def("embedding(Tensor indices, Tensor weight, int embedding_dim, ScalarType dtype) -> Tensor");
  m.def("_column_energies(Tensor weight, Tensor(a!) out) -> ()");
  m.def(
      "_pack_weight(Tensor weight, int encoding, bool float_activations, Tensor? input_scales, "
      "int rotation, Tensor? feedback) -> Tensor");
  m.def("_read_header(Tensor weight) -> (int, int, int, bool)");
}

STABLE_TORCH_LIBRARY_IMPL(rknn, CPU, m) {
  m.impl("embedding", TORCH_BOX(&embedding));
  m.impl("_column_energies", TORCH_BOX(&column_energies));
  m.impl("_pack_weight", TORCH_BOX(&pack_weight));
  m.impl("_read_header", TORCH_BOX(&read_header));
}

}  // namespace rknn::binding
