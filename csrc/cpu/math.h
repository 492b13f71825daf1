// The arithmetic that the loops of tiles.h and panels.h are written over. Each instruction set adds
// its own (x86.h, neon.h) to what any compiler can do, which is here.
//
// A Math has:
//   Scalar, kInput   one activation, and one weight once it is widened
//   Sum              a vector of sums
//   read(from, next) a vector of one channel's weights; `next` is the distance to the next channel,
//                    for a vector that holds more than one group
//   read_input(from) the activations that go with it
//   dot(sum, w, a)   adds their products into any lanes that belong to the channel
//   arrange(words)   a panel's vector, from one 4-byte word of each of kLanes channels
//   dot_word<i>(sum, w, row)   adds that times word i of the row
#pragma once

#include "core/format.h"
#include "core/simd.h"

namespace rknn::cpu {
namespace {

// A vector of weights, loaded alone and where it is written: the in-order Cortex-A55 stalls on a
// paired load, and on one that the compiler has moved down to its use.
template <class V>
RKNN_INLINE V load_weights(const void* from) {
#if RKNN_NEON
  V value;
  asm volatile("ldr %q0, %1" : "=w"(value) : "m"(*static_cast<const Vector<uint8_t>*>(from)));
  return value;
#else
  return load<V>(from);
#endif
}

template <class T, class SumVector>
struct MathOf {
  using Scalar = T;
  using Sum = SumVector;
  static constexpr DType kInput = sizeof(T) == 1   ? DType::kInt8
                                  : sizeof(T) == 2 ? DType::kInt16
                                                   : DType::kFloat32;
  static constexpr int kPerWord = 4 / sizeof(T);
  static constexpr int kPerVector = min<int>(kVectorBytes / sizeof(T), kGroupK);  // of one channel
  static constexpr int kWeightOffset = 0;

  RKNN_INLINE static Sum read_input(const T* from) { return load<Sum>(from); }
  RKNN_INLINE static Sum arrange(Sum words) { return words; }
};

struct FloatMath : MathOf<float, F32> {
  template <class Stored>
  RKNN_INLINE static F32 read(const Stored* from, int64_t) {
    return load_floats(from);
  }
  RKNN_INLINE static F32 dot(F32 sum, F32 weights, F32 input) {
    return multiply_add(weights, input, sum);
  }
  template <int kWord>
  RKNN_INLINE static F32 dot_word(F32 sum, F32 weights, const float* row) {
#if RKNN_NEON
    return vfmaq_laneq_f32(sum, weights, load<F32>(row + kWord / 4 * 4), kWord % 4);
#else
    return multiply_add(weights, splat(row[kWord]), sum);
#endif
  }
};

// Word kWord of a row, in every lane.
template <int kWord>
RKNN_INLINE U32 broadcast_word(const void* row) {
  return load<uint32_t>(static_cast<const uint32_t*>(row) + kWord) + U32{};
}

// int8 widened to int16, which is exact without a four-way dot product.
struct WideMath : MathOf<int16_t, U32> {
  RKNN_INLINE static U32 read(const int8_t* from, int64_t) {
#if RKNN_AVX2
    return U32(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#elif RKNN_NEON
    return U32(vmovl_s8(vld1_s8(from)));
#else
    return U32(__builtin_convertvector(load<Vector<int8_t, 2 * kLanes>>(from), Vector<int16_t>));
#endif
  }
  RKNN_INLINE static U32 dot(U32 sum, U32 weights, U32 input) {
#if RKNN_AVX2
    sum += U32(_mm256_madd_epi16(__m256i(weights), __m256i(input)));
    asm("" : "+x"(sum));  // or GCC regroups the additions, and spills
    return sum;
#else
    const I32 products = I32(Vector<int16_t>(weights) * Vector<int16_t>(input));  // at most 2^14
    return sum + U32(I32(U32(products) << 16) >> 16) + U32(products >> 16);
#endif
  }
  template <int kWord>
  RKNN_INLINE static U32 dot_word(U32 sum, U32 weights, const int16_t* row) {
    return dot(sum, weights, broadcast_word<kWord>(row));
  }
};

// Nibble `kDepth` of the eight in each lane of a stepped line, in the order of K.
template <int kDepth>
RKNN_INLINE I32 nibble_at(U32 line) {
  return I32(line << (28 - kDepth % 4 * 8 - kDepth / 4 * 4)) >> 28;
}

// The steps of kLanes channels, ready to turn their nibbles into bytes of step * nibble + 128.
class Expander {
 public:
  Expander() = default;
  RKNN_INLINE explicit Expander(const int8_t* steps) {
    const U32 step = U32(load_ints(steps));
    steps_ = Pairs((step & 0xffff) | step << 16);
    starts_ = uint16_t{0x8080} - steps_ * uint16_t{0x0808};
  }

  // Two bytes share a 16-bit multiply. Each ends within 8..248, so no carry is left between them.
  template <int kHigh>
  RKNN_INLINE U32 expand(U32 line) const {
    return U32(Pairs(((line >> 4 * kHigh) ^ 0x08080808) & 0x0f0f0f0f) * steps_ + starts_);
  }

 private:
  using Pairs = Vector<uint16_t>;
  Pairs steps_, starts_;
};

// A Source feeds the lane loop of tiles.h, one group of one vector of channels at a time:
//   Steps, read_steps(from)     whatever it keeps of the group's steps
//   Partial, open(sum, offset)  what the group's products are added to
//   word<i>(weights, steps)     word i of the weights from there on, decoded
//   dot_word<i>(partial, w, row), close(sum, partial, steps), finish(sum)
constexpr int kLineBytes = 4 * kBlockN;

// A source whose products go straight into the sums.
template <class Math>
struct PanelSource : Math {
  using typename Math::Sum;
  using Partial = Sum;
  struct Steps {};
  static constexpr int kPerLine = Math::kPerWord;  // weights of one channel
  static constexpr bool kOffsetsGroups = false;

  RKNN_INLINE static Steps read_steps(const int8_t*) { return {}; }
  RKNN_INLINE static Sum open(Sum sum, const int32_t*) { return sum; }
  template <int kWord>
  RKNN_INLINE static Sum word(const uint8_t* weights, Steps) {
    return load_weights<Sum>(weights + kWord * kLineBytes);
  }
  RKNN_INLINE static Sum close(Sum, Sum partial, const auto&) { return partial; }
  RKNN_INLINE static Sum finish(Sum sum) { return sum; }
};

template <class Math>
struct SteppedSource : PanelSource<Math> {
  static constexpr int kPerLine = 8;

  template <int kWord>
  RKNN_INLINE static U32 line_of(const uint8_t* weights) {
    return load<U32>(weights + kWord * Math::kPerWord / kPerLine * kLineBytes);
  }
};

// How a kernel is cut: the most rows of a tile, the vectors of sums that fit in registers, and the
// most rows for which it beats a panel.
struct Shape {
  int rows, sums;
  int64_t max_rows = INT64_MAX;
};

}  // namespace
}  // namespace rknn::cpu
