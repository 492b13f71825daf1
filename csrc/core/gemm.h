// One product, out[m, n] = epilogue(prologue(input)[m, k] x weights[n, k]), for either engine.
#pragma once

#include <cstdint>
#include <limits>

#include "core/base.h"
#include "core/format.h"

namespace rknn {

// Rows of consecutive elements.
template <class Void>
struct MatrixOf {
  Void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t row_stride = 0;  // in elements
};
using Matrix = MatrixOf<void>;
using ConstMatrix = MatrixOf<const void>;

// What happens to an input row before the product. An int8 row passes unchanged, and a uint8 row
// loses 128; the rest of this struct is for float rows.
struct Prologue {
  const float* scales = nullptr;  // [padded k]
  int32_t rotation = 0;           // Hadamard block, or 0
  bool quantize = false;          // to -127..127, with one scale a row
};

enum class Activation : uint8_t { kNone, kSilu, kGelu, kGeluTanh };

// What happens to a sum, in the order of the fields. Arrays have n entries, and null skips a stage.
struct Epilogue {
  const int32_t* zero_points = nullptr;  // of the weights: sum -= zero point * the row's sum
  const int32_t* offsets = nullptr;      // integer sums only: sum += offset

  // Integer sums with an integer output and no `scales` never pass through floats.
  const int32_t* multipliers = nullptr;  // gemmlowp's fixed point: Q31,
  const int32_t* shifts = nullptr;       // and positive to the left

  const float* scales = nullptr;  // then the row's own scale
  ConstMatrix bias;               // one float row
  Activation activation = Activation::kNone;
  ConstMatrix gate;      // float, multiplied in; it may be the output itself
  ConstMatrix residual;  // float, added; it may be the output itself

  // An integer output is rounded half to even, moved, bounded, then saturated to its dtype.
  int32_t out_zero_point = 0;
  double low = -std::numeric_limits<double>::infinity();
  double high = std::numeric_limits<double>::infinity();
};

// Float products only: weight = (stored - zero point) * scale, each [ceil(k / size), n].
struct GroupScales {
  const float* scales = nullptr;
  const int32_t* zero_points = nullptr;  // optional
  int64_t size = 0;
};

struct Gemm {
  int64_t m = 0;
  ConstMatrix input;
  Prologue prologue;
  Weights weights;
  GroupScales groups;
  Epilogue epilogue;
  Matrix output;
  // The epilogue reads what the previous Gemm of the same call wrote at the same row and column
  // (a gate, say). The two have equal m and n.
  bool follows_previous = false;

  // Otherwise the sums are fp32. An integer product has integer weights and k <= kMaxIntegerK.
  bool is_integer() const { return prologue.quantize || !is_float(input.dtype); }

  // A rotated row has no outliers, so 16 bits of fixed point hold it better than fp16 does. Its two
  // int8 digits make exact products, which are up to twice as fast as one in fp32.
  bool takes_digits() const {
    return !is_integer() && prologue.rotation && weights.encoding != Encoding::kFloat16 &&
           weights.k <= kMaxIntegerK && !groups.scales && !epilogue.zero_points;
  }
};

// The product that a packed Linear stands for, with no bias yet.
inline Gemm linear_gemm(const Packed& packed, int64_t m, ConstMatrix input, Matrix output) {
  Gemm gemm;
  gemm.m = m;
  gemm.input = input;
  gemm.prologue = {packed.input_scales, packed.header.rotation,
                   !(packed.header.flags & Header::kFloatActivations)};
  gemm.weights = packed.weights;
  gemm.epilogue.scales = packed.channel_scales;
  gemm.output = output;
  RKNN_CHECK(!gemm.is_integer() || packed.weights.encoding != Encoding::kFloat16,
             "the packed tensor is inconsistent: fp16 weights with int8 activations");
  RKNN_CHECK(!gemm.is_integer() || packed.weights.k <= kMaxIntegerK, "expected K of at most ",
             kMaxIntegerK, ", so that sums fit int32, got ", packed.weights.k);
  return gemm;
}

}  // namespace rknn
