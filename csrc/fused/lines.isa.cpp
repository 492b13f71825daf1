// Elementwise functions, norms and the rotary embedding, one line at a time.
#include "fused/lines.h"

#include <cmath>

#include "core/functions.h"
#include "fused/kernels.h"

namespace rknn::fused {
namespace {

// sin(x + half_turns * pi). Doubles keep the reduction exact to a float's precision below 1e6.
RKNN_INLINE F32 sine(F32 x, double half_turns) {
  using F64 = Vector<double, kLanes>;
  constexpr double kPi = 3.14159265358979323846, kRounder = 0x1.8p52;
  if (!(reduce_max(max(x, -x)) < 1e6f)) [[unlikely]] {
    for (int lane = 0; lane < kLanes; ++lane)
      x[lane] = half_turns ? std::cos(x[lane]) : std::sin(x[lane]);
    return x;
  }
  const F64 wide = __builtin_convertvector(x, F64);
  const F64 nearest = wide * (1 / kPi) + half_turns + kRounder - kRounder;
  const F32 rest = __builtin_convertvector(wide - (nearest - half_turns) * kPi, F32);
  const F32 value = rest * polynomial(rest * rest, 1.0f, -1.f / 6, 1.f / 120, -1.f / 5040,
                                      1.f / 362880, -1.f / 39916800, 1.f / 6227020800.f);
  return (round_to_int(__builtin_convertvector(nearest, F32)) & 1) ? -value : value;
}

// The series serves near zero, where the closed form cancels.
RKNN_INLINE F32 tanh(F32 x) {
  const F32 square = x * x;
  const F32 series = x * polynomial(square, 1.0f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835);
  return square < 0.0625f ? series : 1.0f - 2.0f / (exp(x + x) + 1.0f);
}

RKNN_INLINE F32 rsqrt(F32 x) {
#if RKNN_AVX512
  return 1.0f / _mm512_maskz_sqrt_ps(0xffff, x);
#elif RKNN_AVX2
  return 1.0f / _mm256_sqrt_ps(x);
#elif RKNN_NEON
  return 1.0f / vsqrtq_f32(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
  return 1.0f / x;
#endif
}

// A line that may be one value, repeated.
struct Source {
  explicit Source(Line line)
      : line(line), repeated(splat(line.data && !line.stride ? read_one(line, 0) : 0.0f)) {}
  RKNN_INLINE F32 operator()(int64_t index, int64_t width) const {
    return line.stride ? read(line, index, width) : repeated;
  }

  Line line;
  F32 repeated;
};

void map_line(Function function, Line out, Line a, Line b, int64_t width) {
  const Source first(a), second(b);
  const auto apply = [&](auto body) {
    for (int64_t i = 0; i < width; i += kLanes)
      write(out, i, width, body(first(i, width), second(i, width)));
  };
  switch (function) {
    case Function::kAdd:
      return apply([](F32 x, F32 y) { return x + y; });
    case Function::kSub:
      return apply([](F32 x, F32 y) { return x - y; });
    case Function::kMul:
      return apply([](F32 x, F32 y) { return x * y; });
    case Function::kDiv:
      return apply([](F32 x, F32 y) { return x / y; });
    case Function::kNeg:
      return apply([](F32 x, F32) { return -x; });
    case Function::kSquare:
      return apply([](F32 x, F32) { return x * x; });
    case Function::kCube:
      return apply([](F32 x, F32) { return x * x * x; });
    case Function::kRsqrt:
      return apply([](F32 x, F32) { return rsqrt(x); });
    case Function::kRelu:
      return apply([](F32 x, F32) { return max(x, F32{}); });
    case Function::kSigmoid:
      return apply([](F32 x, F32) { return x < -88.0f ? F32{} : 1.0f / (1.0f + exp(-x)); });
    case Function::kTanh:
      return apply([](F32 x, F32) { return tanh(x); });
    case Function::kSin:
      return apply([](F32 x, F32) { return sine(x, 0.0); });
    case Function::kCos:
      return apply([](F32 x, F32) { return sine(x, 0.5); });
    case Function::kSilu:
      return apply([](F32 x, F32) { return activate(Activation::kSilu, x); });
    case Function::kGelu:
      return apply([](F32 x, F32) { return activate(Activation::kGelu, x); });
    case Function::kGeluTanh:
      return apply([](F32 x, F32) { return activate(Activation::kGeluTanh, x); });
    default:
      return apply([](F32 x, F32) { return x; });
  }
}

// Of term(x) over a line. Sums of 32 vectors are added up apart, which bounds the rounding error.
template <class AnyLine, class Term>
RKNN_INLINE float mean_of(const AnyLine& x, int64_t width, Term term) {
  double total = 0;
  for (int64_t start = 0; start < width; start += 32 * kLanes) {
    F32 sum{};
    for (int64_t i = start; i < min(start + 32 * kLanes, width); i += kLanes) {
      const F32 value = term(read(x, i, width));
      sum += i + kLanes <= width ? value : lane_numbers() < int32_t(width - i) ? value : F32{};
    }
    total += reduce_sum(sum);
  }
  return total / width;
}

void normalize_line(Norm norm, const std::array<Line, 4>& lines, float epsilon, int64_t width) {
  const auto itself = [](F32 value) RKNN_INLINE_LAMBDA { return value; };
  if (norm == Norm::kMean) return write(lines[0], 0, 1, splat(mean_of(lines[1], width, itself)));
  with_lines(lines, width, [&](auto out, auto x, auto weight, auto bias) RKNN_INLINE_LAMBDA {
    const float mean = norm == Norm::kRms ? 0.0f : mean_of(x, width, itself);
    const auto square = [&](F32 value)
                            RKNN_INLINE_LAMBDA { return (value - mean) * (value - mean); };
    const float scale = 1.0f / std::sqrt(mean_of(x, width, square) + epsilon);
    for (int64_t i = 0; i < width; i += kLanes) {
      F32 value = (read(x, i, width) - mean) * scale;
      if (weight.data) value *= read(weight, i, width);
      if (bias.data) value += read(bias, i, width);
      write(out, i, width, value);
    }
  });
}

void rotate_line(const std::array<Line, 4>& lines, int64_t width) {
  const int64_t half = width / 2;
  with_lines(lines, half, [&](auto out, auto x, auto cos, auto sin) RKNN_INLINE_LAMBDA {
    for (int64_t i = 0, j = half; i < half; i += kLanes, j += kLanes) {
      const F32 low = read(x, i, half), high = read(x, j, width);
      write(out, i, half, low * read(cos, i, half) - high * read(sin, i, half));
      write(out, j, width, high * read(cos, j, width) + low * read(sin, j, width));
    }
  });
}

}  // namespace

template <Isa>
const LineKernels& LineKernels::of() {
  static constexpr LineKernels kKernels{map_line, normalize_line, rotate_line};
  return kKernels;
}
template const LineKernels& LineKernels::of<kIsa>();

}  // namespace rknn::fused
