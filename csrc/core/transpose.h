// Transposes blocks of memory with whole-vector loads and stores, for *.isa.cpp files.
#pragma once

#include "core/simd.h"

namespace rknn {
namespace {

// Rows of consecutive bytes.
struct Lines {
  uint8_t* data;
  int64_t stride;

  uint8_t* operator[](int64_t line) const { return data + line * stride; }
  Lines from(int64_t line, int64_t byte) const { return {(*this)[line] + byte, stride}; }
};

// Interleaves, kUnit elements at a time, the low or the high half of each kSpan elements.
template <int kUnit, int kSpan, int kHalf, class V>
RKNN_INLINE V zip(V a, V b) {
  constexpr int kCount = sizeof(V) / sizeof(a[0]);
  return shuffle<[](int i) {
    const int unit = i % kSpan / kUnit;
    return i / kSpan * kSpan + kHalf * kSpan / 2 + unit / 2 * kUnit + i % kUnit + unit % 2 * kCount;
  }>(a, b);
}

// Loads kSpan / kUnit vectors, and stores the transpose of each square that lies along them.
template <int kUnit, int kSpan, class V>
RKNN_INLINE void transpose_squares(Lines from, Lines to) {
  constexpr int kSide = kSpan / kUnit;
  V lines[kSide], zipped[kSide];
  unroll<kSide>([&](auto i) RKNN_INLINE_LAMBDA { lines[i] = load<V>(from[i]); });
  unroll<__builtin_ctz(kSide)>([&](auto) RKNN_INLINE_LAMBDA {
    unroll<kSide / 2>([&](auto i) RKNN_INLINE_LAMBDA {
      zipped[2 * i] = zip<kUnit, kSpan, 0>(lines[i], lines[i + kSide / 2]);
      zipped[2 * i + 1] = zip<kUnit, kSpan, 1>(lines[i], lines[i + kSide / 2]);
    });
    unroll<kSide>([&](auto i) RKNN_INLINE_LAMBDA { lines[i] = zipped[i]; });
  });
  unroll<kSide>([&](auto i) RKNN_INLINE_LAMBDA { store(to[i], lines[i]); });
}

// A square of units of 8 bytes or more, one vector a side.
template <int kBytes>
RKNN_INLINE void transpose_units(Lines from, Lines to) {
  transpose_squares<kBytes / 8, kVectorBytes / 8, Vector<uint64_t>>(from, to);
}

// A square of kWidth bytes a side. Narrow shuffles stay within 16 bytes on x86, so a wider square
// first has its 16-byte squares moved into place.
template <class T, int kWidth>
RKNN_INLINE void transpose_square(Lines from, Lines to) {
  constexpr int kSide = 16 / sizeof(T);
  using V = Vector<T, kWidth / sizeof(T)>;
  if constexpr (kWidth == 16) {
    transpose_squares<1, kSide, V>(from, to);
  } else {
    alignas(64) uint8_t buffer[kWidth * kWidth / sizeof(T)];
    const Lines moved{buffer, kWidth};
    for (int line = 0; line < kSide; ++line) {
      transpose_units<16>({from[line], kSide * from.stride}, {moved[line], kSide * kWidth});
    }
    for (int line = 0; line < kWidth / int(sizeof(T)); line += kSide) {
      transpose_squares<1, kSide, V>(moved.from(line, 0), to.from(line, 0));
    }
  }
}

// Squares at the edges overlap their neighbours, so only a thin block needs a narrower path.
template <class T, int kWidth = kVectorBytes>
void transpose_as(Lines from, Lines to, int64_t lines, int64_t width) {
  constexpr int64_t kSize = sizeof(T), kSide = kWidth / kSize;
  if constexpr (kSide > 1) {
    if (min(lines, width) < kSide) {
      return transpose_as<T, (kWidth > 16 ? 16 : kSize)>(from, to, lines, width);
    }
  }
  for (int64_t line = 0; line < lines; line += kSide) {
    for (int64_t column = 0; column < width; column += kSide) {
      const int64_t y = min(line, lines - kSide), x = min(column, width - kSide);
      const Lines source = from.from(y, x * kSize), target = to.from(x, y * kSize);
      if constexpr (kSide > 1) {
        transpose_square<T, kWidth>(source, target);
      } else {
        store(target.data, load<T>(source.data));
      }
    }
  }
}

// `from` has `lines` lines of `width` elements. The two do not overlap.
inline void transpose_block(Lines from, Lines to, int64_t lines, int64_t width,
                            int64_t element_bytes) {
  if (element_bytes == 1) return transpose_as<uint8_t>(from, to, lines, width);
  if (element_bytes == 2) return transpose_as<uint16_t>(from, to, lines, width);
  transpose_as<uint32_t>(from, to, lines, width);
}

}  // namespace
}  // namespace rknn
