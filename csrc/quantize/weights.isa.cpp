// A block of channels goes: load as floats, balance and rotate, scale, round, store.
#include "quantize/weights.h"
#include "core/rows.h"
#include "core/simd.h"
#include "core/stages.h"
#include "core/transpose.h"
#include "quantize/rounding.h"

namespace rknn {
namespace {

// Reads a block as [kBlockN][padded k] floats, padded with zeros.
template <class T>
void load_block(const T* data, const FloatWeights& source, int64_t first, float* rows) {
  const int64_t padded_k = round_up(source.k, kGroupK);
  const int64_t channels = min<int64_t>(kBlockN, source.n - first);
  const auto load_group = [&](const T* from, int64_t count, float* to) RKNN_INLINE_LAMBDA {
    for (int k = 0; k < kGroupK; k += kLanes)
      store(to + k, k < count ? load_floats(from + k, count - k) : F32{});
  };
  data += first * source.n_stride;
  if (source.k_stride == 1) {
    for (int64_t channel = 0; channel < channels; ++channel) {
      for (int64_t k = 0; k < padded_k; k += kGroupK) {
        load_group(data + channel * source.n_stride + k, source.k - k,
                   rows + channel * padded_k + k);
      }
    }
  } else {
    // Tile by tile, so that a transposed weight's cache lines are each fetched once.
    for (int64_t k = 0; k < padded_k; k += kGroupK) {
      const int64_t count = min<int64_t>(kGroupK, source.k - k);
      T tile[kBlockN][kGroupK];
      for (int64_t i = 0; i < count; ++i) {
        const T* column = data + (k + i) * source.k_stride;
        for (int64_t channel = 0; channel < channels; ++channel)
          tile[channel][i] = column[channel * source.n_stride];
      }
      for (int64_t channel = 0; channel < channels; ++channel)
        load_group(tile[channel], count, rows + channel * padded_k + k);
    }
  }
  std::memset(rows + channels * padded_k, 0, (kBlockN - channels) * padded_k * sizeof(float));
}

void load_block(const FloatWeights& source, int64_t first, float* rows) {
  with_float_type(source.dtype, [&]<class T>(T) {
    load_block(static_cast<const T*>(source.data), source, first, rows);
  });
}

void add_energies(const FloatWeights& source, int64_t first, double* energies, float* rows) {
  using F64 = Vector<double>;  // a float's square may not fit a float
  const int64_t padded_k = round_up(source.k, kGroupK);
  load_block(source, first, rows);
  for (int64_t channel = 0; channel < kBlockN; ++channel, rows += padded_k) {
    for (int64_t k = 0; k < padded_k; k += kLanes / 2) {
      const F64 value = __builtin_convertvector(load<Vector<float, kLanes / 2>>(rows + k), F64);
      store(energies + k, load<F64>(energies + k) + value * value);
    }
  }
}

// The power of two that divides `largest` into [2^14, 2^15), as far as a normal float can. There
// fp16 keeps the most bits, and a rotation can neither overflow nor underflow.
float binary_scale(float largest) {
  const uint32_t bits = uint32_t(max(load<int32_t>(&largest) >> 23, 15) - 14) << 23;
  return load<float>(&bits);
}

void store_halves(const float* rows, int64_t first, const Packed& target, Half* halves) {
  const int64_t padded_k = target.weights.padded_k();
  for (int64_t channel = first; channel < first + kBlockN; ++channel, rows += padded_k) {
    const float scale = binary_scale(largest_magnitude(rows, padded_k)), inverse = 1.0f / scale;
    for (int64_t k = 0; k < padded_k; k += kLanes)
      store_floats(halves + k, load<F32>(rows + k) * inverse);
    target.channel_scales[channel] = scale;
    write_channel(target, channel, halves, nullptr);
  }
}

// Balances and rotates each row, and lays them out as panels, [kBlockN / kLanes][padded k] vectors,
// in units that make a channel's largest weight `range`.
void prepare_panels(float* rows, int64_t first, float range, const Packed& target, F32* panels,
                    float* factors) {
  const int64_t padded_k = target.weights.padded_k();
  const int32_t rotation = target.header.rotation;
  for (int64_t k = 0; k < padded_k; k += kLanes) {
    store(factors + k, 1.0f / (load<F32>(target.input_scales + k) * float(rotation)));
  }
  float inverses[kBlockN];
  for (int channel = 0; channel < kBlockN; ++channel) {
    float* row = rows + channel * padded_k;
    const float scale = binary_scale(largest_magnitude(row, padded_k)), inverse = 1.0f / scale;
    for (int64_t k = 0; k < padded_k; k += kLanes)
      store(row + k, load<F32>(row + k) * inverse * load<F32>(factors + k));
    active<Stages>().rotate(row, padded_k, rotation);
    const float largest = largest_magnitude(row, padded_k);
    inverses[channel] = largest > 0 ? range / largest : 0;
    target.channel_scales[first + channel] = largest / range * scale;
  }
  for (int channel = 0; channel < kBlockN; channel += kLanes, panels += padded_k) {
    for (int64_t k = 0; k < padded_k; k += kLanes) {
      F32 square[kLanes];
      unroll<kLanes>([&](int i) RKNN_INLINE_LAMBDA {
        square[i] = load<F32>(rows + (channel + i) * padded_k + k) * inverses[channel + i];
      });
      transpose(square);
      std::memcpy(panels + k, square, sizeof square);
    }
  }
}

// `codes` has room for [kBlockN][padded k], then the steps.
template <bool kStepped>
void store_integers(F32* panels, int64_t first, const float* feedback, const Packed& target,
                    int8_t* codes) {
  const int64_t padded_k = target.weights.padded_k(), groups = padded_k / kGroupK;
  int8_t* steps = codes + kBlockN * padded_k;
  // Groups are the outer loop, so that a group's rows of `feedback` stay in cache for every panel.
  for (int64_t start = padded_k - kGroupK; start >= 0; start -= kGroupK) {
    for (int channel = 0; channel < kBlockN; channel += kLanes) {
      Group group;
      round_group<kStepped>(panels + channel / kLanes * padded_k, start, feedback, padded_k, group);
      for (int k = 0; k < kGroupK; k += kLanes) {
        F32 square[kLanes];
        std::memcpy(square, group.codes + k, sizeof square);
        transpose(square);
        unroll<kLanes>([&](int i) RKNN_INLINE_LAMBDA {
          store_ints(codes + (channel + i) * padded_k + start + k, round_to_int(square[i]));
        });
      }
      if constexpr (kStepped) {
        for (int i = 0; i < kLanes; ++i)
          steps[(channel + i) * groups + start / kGroupK] = int8_t(group.step[i]);
      }
    }
  }
  for (int channel = 0; channel < kBlockN; ++channel) {
    write_channel(target, first + channel, codes + channel * padded_k, steps + channel * groups);
  }
}

void quantize_block(const FloatWeights& source, int64_t first, const float* feedback,
                    const Packed& target, float* scratch) {
  const int64_t padded_k = target.weights.padded_k();
  float* rows = scratch;
  F32* panels = reinterpret_cast<F32*>(rows + kBlockN * padded_k);
  float* spare_row = rows + 2 * kBlockN * padded_k;
  load_block(source, first, rows);
  if (target.weights.encoding == Encoding::kFloat16) {
    return store_halves(rows, first, target, reinterpret_cast<Half*>(spare_row));
  }
  const bool stepped = target.weights.encoding == Encoding::kStepped4;
  prepare_panels(rows, first, stepped ? 8 * kMaxStep : 127, target, panels, spare_row);
  (stepped ? store_integers<true> : store_integers<false>)(panels, first, feedback, target,
                                                           reinterpret_cast<int8_t*>(rows));
}

void dequantize_channel(const Packed& source, int64_t channel, Matrix output, float* scratch) {
  const Weights& weights = source.weights;
  const int64_t padded_k = weights.padded_k();
  float* row = scratch;
  int8_t* codes = reinterpret_cast<int8_t*>(scratch + padded_k);
  int8_t* steps = codes + padded_k;
  read_channel(weights, channel, codes, steps);
  for (int64_t k = 0; k < padded_k; k += kLanes) {
    const F32 value = weights.encoding == Encoding::kFloat16
                          ? load_floats(reinterpret_cast<const Half*>(codes) + k)
                          : load_floats(codes + k);
    store(row + k, weights.steps ? value * float(steps[k / kGroupK]) : value);
  }
  if (source.header.rotation) active<Stages>().rotate(row, padded_k, source.header.rotation);
  const float scale = source.channel_scales[channel];
  with_float_type(output.dtype, [&]<class T>(T) {
    for (int64_t k = 0; k < weights.k; k += kLanes) {
      F32 value = load<F32>(row + k);
      if (source.input_scales) value *= load<F32>(source.input_scales + k);
      store_floats(static_cast<T*>(output.data) + k, value * scale, weights.k - k);
    }
  });
}

}  // namespace

template <Isa>
const Quantizer& Quantizer::of() {
  static constexpr Quantizer kTable{rknn::add_energies, rknn::quantize_block,
                                    rknn::dequantize_channel};
  return kTable;
}
template const Quantizer& Quantizer::of<kIsa>();

}  // namespace rknn
