// The prologue: balance, rotate and quantize one input row, and lay it out for an engine.
#include <cmath>
#include <limits>

#include "core/hadamard.h"
#include "core/scratch.h"
#include "core/stages.h"

namespace rknn {
namespace {

constexpr int kGroupVectors = kGroupK / kLanes;

// Stores the 32 values that make(k), make(k + kLanes), ... give.
template <class T, class Make>
RKNN_INLINE void store_group(T* to, int64_t k, Make make) {
  if constexpr (std::is_same_v<T, int8_t> && kGroupVectors >= 4) {
    const auto halves = [&](int i) RKNN_INLINE_LAMBDA {
      const I32 low = make(k + i * kLanes), high = make(k + (i + 1) * kLanes);
      return Vector<int8_t>(unzip<0>(Vector<int16_t>(low), Vector<int16_t>(high)));
    };
    unroll<kGroupVectors / 4>([&](auto i) RKNN_INLINE_LAMBDA {
      store(to + i * kVectorBytes, unzip<0>(halves(4 * i), halves(4 * i + 2)));
    });
  } else {
    unroll<kGroupVectors>([&](auto i) RKNN_INLINE_LAMBDA {
      if constexpr (std::is_integral_v<T>)
        store_ints(to + i * kLanes, make(k + i * kLanes));
      else
        store_floats(to + i * kLanes, make(k + i * kLanes));
    });
  }
}

template <int kCellBytes, class T>
RKNN_INLINE void scatter(T* to, const T (&group)[kGroupK], int64_t cell_stride) {
  constexpr int kCell = kCellBytes / sizeof(T);
  unroll<kGroupK / kCell>([&](auto i) RKNN_INLINE_LAMBDA {
    std::memcpy(to + i * cell_stride, group + i * kCell, kCellBytes);
  });
}

// fill(to, k) stores the group at k.
template <class T, class Fill>
RKNN_INLINE void write_groups(Cells cells, int64_t slot, int64_t padded_k, Fill fill) {
  T* to = static_cast<T*>(cells.data) + slot * cells.cell;
  for (int64_t k = 0; k < padded_k; k += kGroupK, to += kGroupK * cells.rows) {
    if (cells.cell == kGroupK) {
      fill(to, k);
      continue;
    }
    T group[kGroupK];
    fill(group, k);
    const int64_t cell_bytes = cells.cell * sizeof(T), stride = cells.cell * cells.rows;
    if (cell_bytes == 8)
      scatter<8>(to, group, stride);
    else if (cell_bytes == 16)
      scatter<16>(to, group, stride);
    else if (cell_bytes == 32)
      scatter<32>(to, group, stride);
    else if constexpr (sizeof(T) == 4)
      scatter<64>(to, group, stride);
  }
}

// make(k) gives the vector at k, and is called once for each.
template <class T, class Make>
RKNN_INLINE void write_row(const Cells& cells, int64_t slot, int64_t padded_k, Make make) {
  write_groups<T>(cells, slot, padded_k,
                  [&](T* to, int64_t k) RKNN_INLINE_LAMBDA { store_group(to, k, make); });
}

// Bytes to bytes, each xor `flip`, with no widening. Returns the row's sum.
int32_t copy_bytes(const uint8_t* input, uint8_t flip, const Cells& cells, int64_t slot,
                   int64_t count) {
  using Words = Vector<uint32_t, min(kLanes, kGroupK / 4)>;
  Words total{};  // of each byte plus 128
  write_groups<int8_t>(cells, slot, count, [&](int8_t* to, int64_t k) RKNN_INLINE_LAMBDA {
    unroll<kGroupK / sizeof(Words)>([&](auto i) RKNN_INLINE_LAMBDA {
      const Words bytes = load<Words>(input + k + i * sizeof(Words)) ^ flip * 0x01010101u;
      store(to + i * sizeof(Words), bytes);
      const Words raised = bytes ^ 0x80808080,
                  pairs = (raised & 0x00ff00ff) + (raised >> 8 & 0x00ff00ff);
      total += (pairs & 0xffff) + (pairs >> 16);
    });
  });
  return reduce<sizeof(Words) / 8>(total, [](Words a, Words b) { return a + b; }) - 128 * count;
}

// Returns the row's sum.
template <class Make>
RKNN_INLINE int32_t write_integers(const Cells& cells, int64_t slot, int64_t padded_k, Make make) {
  I32 sum{};
  const auto summed = [&](int64_t k) RKNN_INLINE_LAMBDA {
    const I32 value = make(k);
    sum += value;
    return value;
  };
  if (cells.dtype == DType::kInt8)
    write_row<int8_t>(cells, slot, padded_k, summed);
  else
    write_row<int16_t>(cells, slot, padded_k, summed);
  return reduce_sum(sum);
}

template <class T>
const T* row_of(const Gemm& gemm, int64_t row) {
  return static_cast<const T*>(gemm.input.data) + row * gemm.input.row_stride;
}

// The row itself, or a copy in `spare` that `fill` pads.
template <class T>
const T* padded_row(const Gemm& gemm, int64_t row, T fill, Scratch& spare) {
  const int64_t k = gemm.weights.k, padded_k = gemm.weights.padded_k();
  if (k == padded_k) return row_of<T>(gemm, row);
  T* copy = spare.get<T>(padded_k);
  std::memcpy(copy, row_of<T>(gemm, row), k * sizeof(T));
  for (int64_t i = k; i < padded_k; ++i) copy[i] = fill;
  return copy;
}

// Fills `values` with the row, balanced and rotated.
template <class T>
void transform(const T* input, Prologue prologue, float* values, int64_t count) {
  const auto read = [=](int64_t i) RKNN_INLINE_LAMBDA {
    const F32 value = load_floats(input + i);
    return prologue.scales ? value * load<F32>(prologue.scales + i) : value;
  };
  if (prologue.rotation) return hadamard(values, count, prologue.rotation, read);
  for (int64_t i = 0; i < count; i += kLanes) store(values + i, read(i));
}

// Returns the row's scale, and sets what `values` must be multiplied by to fill int8 or fp16.
float fit_range(float* values, int64_t count, bool to_int8, float& factor) {
  float largest = largest_magnitude(values, count);
  factor = 1;
  if (largest == 0) return 0;
  if (!std::isfinite(largest)) {
    std::memset(values, 0, count * sizeof(float));
    return std::numeric_limits<float>::quiet_NaN();
  }
  // Only fp32 inputs are that small, and their reciprocal would overflow.
  const float boost = largest < 0x1p-100f ? 0x1p64f : 1.0f;
  if (boost != 1) {
    for (int64_t i = 0; i < count; i += kLanes) store(values + i, load<F32>(values + i) * boost);
    largest *= boost;
  }
  // In fp16 the largest lands in [2^14, 2^15), so that small values keep their bits. A row that is
  // already above that and fits is left alone, which keeps every fp16 input exact.
  const bool fits_half = largest >= 0x1p15f && largest <= 65504.0f;
  factor = to_int8 ? 127 / largest : fits_half ? 1 : std::ldexp(1.0f, 14 - std::ilogb(largest));
  return (to_int8 ? largest / 127 : 1 / factor) / boost;
}

RowStats prologue(const Gemm& gemm, int64_t row, const Cells& cells, int64_t slot) {
  thread_local struct {
    Scratch padded, transformed;
  } scratch;
  const int64_t count = gemm.weights.padded_k();
  RowStats stats{1, 0, 0};
  if (!is_float(gemm.input.dtype)) {
    const uint8_t flip = gemm.input.dtype == DType::kUInt8 ? 128 : 0;
    const uint8_t* input = padded_row(gemm, row, flip, scratch.padded);
    if (cells.dtype == DType::kInt8) return {1, copy_bytes(input, flip, cells, slot, count), 0};
    stats.sum = write_integers(cells, slot, count, [=](int64_t k) RKNN_INLINE_LAMBDA {
      return (load_ints(input + k) ^ (128 - flip)) - 128;
    });
    return stats;
  }

  const bool as_it_is = !gemm.prologue.scales && !gemm.prologue.rotation &&
                        cells.dtype == DType::kFloat32 && !gemm.epilogue.zero_points;
  if (as_it_is) {
    with_float_type(gemm.input.dtype, [&]<class T>(T zero) {
      const T* input = padded_row(gemm, row, zero, scratch.padded);
      write_row<float>(cells, slot, count,
                       [=](int64_t k) RKNN_INLINE_LAMBDA { return load_floats(input + k); });
    });
    return stats;
  }

  float* values = scratch.transformed.get<float>(count);
  with_float_type(gemm.input.dtype, [&]<class T>(T zero) {
    transform(padded_row(gemm, row, zero, scratch.padded), gemm.prologue, values, count);
  });
  float factor = 1;
  if (cells.dtype != DType::kFloat32) {
    stats.scale = fit_range(values, count, !is_float(cells.dtype), factor);
  }
  const auto scaled = [values, &factor](int64_t k)
                          RKNN_INLINE_LAMBDA { return load<F32>(values + k) * factor; };
  if (!is_float(cells.dtype)) {
    for (int digit = 0; digit < cells.digit; ++digit, factor = kDigitBase) {
      for (int64_t k = 0; k < count; k += kLanes)
        store(values + k, scaled(k) - to_float(round_to_int(scaled(k))));
    }
    stats.sum = write_integers(cells, slot, count, [=](int64_t k) RKNN_INLINE_LAMBDA {
      return round_to_int(load<F32>(values + k) * factor);
    });
    return stats;
  }
  if (cells.dtype == DType::kFloat32)
    write_row<float>(cells, slot, count, scaled);
  else
    write_row<Half>(cells, slot, count, scaled);
  if (gemm.epilogue.zero_points) {
    F32 sum{};
    for (int64_t k = 0; k < count; k += kLanes) sum += scaled(k);
    stats.float_sum = reduce_sum(sum);
  }
  return stats;
}

void rotate(float* values, int64_t count, int32_t block) {
  transform(values, {.rotation = block}, values, count);
}

}  // namespace

template <Isa>
InputStages InputStages::of() {
  return {rknn::prologue, rknn::rotate};
}
template InputStages InputStages::of<kIsa>();

}  // namespace rknn
