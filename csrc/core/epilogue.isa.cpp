// The epilogue: from sums to the output. Only this file knows output types and ragged edges.
#include <cmath>

#include "core/fixed_point.h"
#include "core/functions.h"
#include "core/stages.h"

namespace rknn {
namespace {

// The output's bounds; for an integer output, before its zero point is added.
struct Bounds {
  explicit Bounds(const Gemm& gemm) {
    const Epilogue& epilogue = gemm.epilogue;
    const DType dtype = gemm.output.dtype;
    applies = std::isfinite(epilogue.low) || std::isfinite(epilogue.high);
    low = epilogue.low, high = epilogue.high;
    if (is_float(dtype)) return;
    const double span = int64_t{1} << 8 * size_of(dtype);
    const double lowest = dtype == DType::kUInt8 ? 0 : -span / 2;
    const auto unmoved = [&](double bound) {
      const double saturated = min(max(bound, lowest), lowest + span - 1);
      return int32_t(
          min<double>(max<double>(saturated - epilogue.out_zero_point, INT32_MIN), INT32_MAX));
    };
    int_low = unmoved(std::ceil(epilogue.low)), int_high = unmoved(std::floor(epilogue.high));
  }

  bool applies;
  float low, high;
  int32_t int_low = 0, int_high = 0;
};

// kLanes sums from cells of four.
RKNN_INLINE U32 gather(const uint32_t* from, int64_t cell_stride) {
#if RKNN_AVX512 || RKNN_AVX2
  if (cell_stride != 4) {
    const auto pair = [&](int cell) RKNN_INLINE_LAMBDA {
      return _mm256_set_m128i(load<__m128i>(from + (cell + 1) * cell_stride),
                              load<__m128i>(from + cell * cell_stride));
    };
#if RKNN_AVX512
    return U32(_mm512_inserti64x4(_mm512_castsi256_si512(pair(0)), pair(2), 1));
#else
    return U32(pair(0));
#endif
  }
#endif
  (void)cell_stride;
  return load<U32>(from);
}

// Up to kCount vectors of one row. Each stage is chosen once for them all, and they stay in
// registers throughout. Only a strip of one vector may be ragged.
template <int kCount>
class Strip {
 public:
  RKNN_INLINE Strip(const Gemm& gemm, int64_t row, int64_t column, int64_t columns)
      : gemm_(gemm), row_(row), column_(column), width_(kCount == 1 ? columns : kLanes) {}

  RKNN_INLINE void finish(const Sums& sums, int64_t offset, RowStats stats, const Bounds& bounds) {
    const Epilogue& epilogue = gemm_.epilogue;
    if (gemm_.is_integer()) {
      total(ints_, sums, offset);
      adjust_ints(stats.sum);
      if (!is_float(gemm_.output.dtype) && !epilogue.scales) return write_ints(bounds);
      each([&](auto i) RKNN_INLINE_LAMBDA { floats_[i] = to_float(I32(ints_[i])); });
    } else {
      total(floats_, sums, offset);
      if (epilogue.zero_points) {
        each([&](auto i) RKNN_INLINE_LAMBDA {
          floats_[i] -= to_float(ints_at(epilogue.zero_points, i)) * stats.float_sum;
        });
      }
    }
    adjust_floats(stats.scale);
    if (is_float(gemm_.output.dtype)) return write_floats(bounds);
    each([&](auto i) RKNN_INLINE_LAMBDA {
      ints_[i] = U32(round_to_int(min(max(splat(-0x1p31f), floats_[i]), splat(0x1.fffffep30f))));
    });
    write_ints(bounds);
  }

 private:
  template <class Body>
  RKNN_INLINE static void each(Body body) {
    unroll<kCount>(body);
  }

  RKNN_INLINE I32 ints_at(const int32_t* columns, int i) const {
    return load_ints(columns + column_ + i * kLanes, width_);
  }

  template <class V>
  RKNN_INLINE static void total(V (&values)[kCount], const Sums& sums, int64_t offset) {
    const auto part = [&](int index, int i) RKNN_INLINE_LAMBDA {
      const auto* from = static_cast<const uint32_t*>(sums.parts[index]) + offset;
      return V(gather(from + i * (kLanes / 4) * sums.cell_stride, sums.cell_stride));
    };
    each([&](auto i) RKNN_INLINE_LAMBDA { values[i] = part(0, i); });
    for (int index = 1; index < sums.part_count; ++index) {
      each([&](auto i) RKNN_INLINE_LAMBDA { values[i] += part(index, i); });
    }
  }

  // Unsigned, because the terms may wrap on their way to a result that fits.
  RKNN_INLINE void adjust_ints(uint32_t row_sum) {
    const Epilogue& epilogue = gemm_.epilogue;
    if (epilogue.zero_points) {
      each([&](auto i)
               RKNN_INLINE_LAMBDA { ints_[i] -= U32(ints_at(epilogue.zero_points, i)) * row_sum; });
    }
    if (epilogue.offsets) {
      each([&](auto i) RKNN_INLINE_LAMBDA { ints_[i] += U32(ints_at(epilogue.offsets, i)); });
    }
    if (epilogue.multipliers) {
      each([&](auto i) RKNN_INLINE_LAMBDA {
        ints_[i] = U32(requantize(I32(ints_[i]), ints_at(epilogue.multipliers, i),
                                  ints_at(epilogue.shifts, i)));
      });
    }
  }

  template <bool kMultiply, class T>
  RKNN_INLINE void combine(const T* from) {
    each([&](auto i) RKNN_INLINE_LAMBDA {
      const F32 operand = load_floats(from + column_ + i * kLanes, width_);
      floats_[i] = kMultiply ? floats_[i] * operand : floats_[i] + operand;
    });
  }

  template <bool kMultiply>
  RKNN_INLINE void combine(const ConstMatrix& matrix, int64_t row) {
    if (!matrix.data) return;
    with_float_type(matrix.dtype, [&]<class T>(T) RKNN_INLINE_LAMBDA {
      combine<kMultiply>(static_cast<const T*>(matrix.data) + row * matrix.row_stride);
    });
  }

  RKNN_INLINE void adjust_floats(float row_scale) {
    const Epilogue& epilogue = gemm_.epilogue;
    if (epilogue.scales) combine<true>(epilogue.scales);
    each([&](auto i) RKNN_INLINE_LAMBDA { floats_[i] *= row_scale; });
    combine<false>(epilogue.bias, 0);
    if (epilogue.activation != Activation::kNone) {
      each([&](auto i)
               RKNN_INLINE_LAMBDA { floats_[i] = activate(epilogue.activation, floats_[i]); });
    }
    combine<true>(epilogue.gate, row_);
    combine<false>(epilogue.residual, row_);
  }

  template <class T>
  RKNN_INLINE T* output() const {
    return static_cast<T*>(gemm_.output.data) + row_ * gemm_.output.row_stride + column_;
  }

  RKNN_INLINE void write_floats(const Bounds& bounds) {
    if (bounds.applies) {
      each([&](auto i) RKNN_INLINE_LAMBDA {
        floats_[i] = min(max(floats_[i], splat(bounds.low)), splat(bounds.high));
      });
    }
    with_float_type(gemm_.output.dtype, [&]<class T>(T) RKNN_INLINE_LAMBDA {
      T* to = output<T>();
      each([&](auto i) RKNN_INLINE_LAMBDA { store_floats(to + i * kLanes, floats_[i], width_); });
    });
  }

  RKNN_INLINE void write_ints(const Bounds& bounds) {
    each([&](auto i) RKNN_INLINE_LAMBDA {
      const I32 bounded = min(max(I32(ints_[i]), splat(bounds.int_low)), splat(bounds.int_high));
      ints_[i] = U32(bounded) + uint32_t(gemm_.epilogue.out_zero_point);
    });
    const auto write = [&](auto* to) RKNN_INLINE_LAMBDA {
      each([&](auto i) RKNN_INLINE_LAMBDA { store_ints(to + i * kLanes, I32(ints_[i]), width_); });
    };
    const int64_t bytes = size_of(gemm_.output.dtype);
    if (bytes == 4)
      write(output<int32_t>());
    else if (bytes == 2)
      write(output<int16_t>());
    else
      write(output<int8_t>());
  }

  const Gemm& gemm_;
  const int64_t row_, column_, width_;
  U32 ints_[kCount];
  F32 floats_[kCount];
};

// Finishes rows [begin, end) of the region from column `done` on, as far as strips of kCount
// vectors reach, and returns where they stopped.
template <int kCount>
[[gnu::noinline]] int64_t finish_strips(const Gemm& gemm, const Region& region, const Sums& sums,
                                        const RowStats* stats, const Bounds& bounds, int64_t begin,
                                        int64_t end, int64_t done) {
  constexpr int kWidth = kCount * kLanes;
  for (; region.columns - done >= (kCount == 1 ? 1 : kWidth); done += kWidth) {
    for (int64_t row = begin; row < end; ++row) {
      Strip<kCount>(gemm, region.row + row, region.column + done, region.columns - done)
          .finish(sums, row * sums.row_stride + done / 4 * sums.cell_stride, stats[row], bounds);
    }
  }
  return done;
}

void epilogue(const Gemm& gemm, const Region& region, const Sums& sums, const RowStats* stats) {
  const Bounds bounds(gemm);
  constexpr int kRows = 4;  // that share a cache line of native C
  for (int64_t begin = 0; begin < region.rows; begin += kRows) {
    const int64_t end = min(begin + kRows, region.rows);
    const int64_t done = finish_strips<4>(gemm, region, sums, stats, bounds, begin, end, 0);
    if (done < region.columns)
      finish_strips<1>(gemm, region, sums, stats, bounds, begin, end, done);
  }
}

}  // namespace

template <Isa>
const Stages& Stages::of() {
  static const Stages stages{InputStages::of<kIsa>(), rknn::epilogue};
  return stages;
}
template const Stages& Stages::of<kIsa>();

}  // namespace rknn
