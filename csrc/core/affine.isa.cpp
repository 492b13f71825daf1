#include "core/affine.h"

#include "core/bytes.h"

namespace rknn {
namespace {

// Calls body(reals, stored, count, scale, zero point) on each vector of the run.
template <class Real, class Stored, class Body>
RKNN_INLINE void walk(const AffineRun& run, Body body) {
  auto* const reals = static_cast<Real*>(run.reals);
  auto* const stored = static_cast<Stored*>(run.stored);
  const int64_t count = run.count, group = run.group;
  const float* scales = run.scales + run.first / group;
  const int32_t* zero_points = run.zero_points ? run.zero_points + run.first / group : nullptr;
  const auto vectors = [&](int64_t at, int64_t end, auto step) RKNN_INLINE_LAMBDA {
    for (; at < end; at += kLanes) step(at, end - at);
  };
  if (group == 1) {
    return vectors(0, count, [&](int64_t at, int64_t lanes) RKNN_INLINE_LAMBDA {
      body(reals + at, stored + at, lanes, load_floats(scales + at, lanes),
           zero_points ? load_ints(zero_points + at, lanes) : I32{});
    });
  }
  int64_t length = group - run.first % group;
  for (int64_t begin = 0, entry = 0; begin < count; begin += length, length = group, ++entry) {
    const F32 scale = splat(scales[entry]);
    const I32 zero_point = splat(zero_points ? zero_points[entry] : 0);
    length = min(length, count - begin);
    vectors(begin, begin + length, [&](int64_t at, int64_t lanes) RKNN_INLINE_LAMBDA {
      body(reals + at, stored + at, lanes, scale, zero_point);
    });
  }
}

template <class Body>
RKNN_INLINE void walk(const AffineRun& run, Body body) {
  with_float_type(run.real_dtype, [&]<class Real>(Real) RKNN_INLINE_LAMBDA {
    if (run.stored_dtype == DType::kInt8) return walk<Real, int8_t>(run, body);
    if (run.stored_dtype == DType::kUInt8) return walk<Real, uint8_t>(run, body);
    walk<Real, int16_t>(run, body);
  });
}

bool quantize(const AffineRun& run, int32_t low, int32_t high) {
  I32 unordered{};
  walk(run, [&](const auto* reals, auto* stored, int64_t lanes, F32 scale,
                I32 zero_point) RKNN_INLINE_LAMBDA {
    const F32 real = load_floats(reals, lanes), quotient = real / scale;
    unordered |= (real != real) | (scale != scale);
    // 0 / 0, which the scale of an all-zero channel gives, stands for 0.
    const F32 steps = min(max(quotient == quotient ? quotient : F32{}, to_float(low - zero_point)),
                          to_float(high - zero_point));
    store_ints(stored, round_to_int(steps) + zero_point, lanes);
  });
  return reduce_max(U32(unordered)) == 0;
}

void dequantize(const AffineRun& run) {
  walk(run, [](auto* reals, const auto* stored, int64_t lanes, F32 scale,
               I32 zero_point) RKNN_INLINE_LAMBDA {
    store_floats(reals, to_float(load_ints(stored, lanes) - zero_point) * scale, lanes);
  });
}

}  // namespace

template <Isa>
const Affine& Affine::of() {
  static constexpr Affine kTable{rknn::quantize, rknn::dequantize, rknn::pack_nibbles,
                                 rknn::unpack_nibbles};
  return kTable;
}
template const Affine& Affine::of<kIsa>();

}  // namespace rknn
