// Transposes in registers, with whole-vector loads and stores, for *.isa.cpp files.
#pragma once

#include "core/simd.h"

namespace rknn {
namespace {

// From [kLanes][kCount] elements to [kCount][kLanes], or with kBack, back.
template <bool kBack = false, int kCount, class V>
RKNN_INLINE void transpose(V (&vectors)[kCount]) {
  unroll<__builtin_ctz(kCount)>([&](auto) RKNN_INLINE_LAMBDA {
    V next[kCount];
    unroll<kCount / 2>([&](auto i) RKNN_INLINE_LAMBDA {
      if constexpr (kBack) {
        next[2 * i] = zip<0>(vectors[i], vectors[i + kCount / 2]);
        next[2 * i + 1] = zip<1>(vectors[i], vectors[i + kCount / 2]);
      } else {
        next[i] = unzip<0>(vectors[2 * i], vectors[2 * i + 1]);
        next[i + kCount / 2] = unzip<1>(vectors[2 * i], vectors[2 * i + 1]);
      }
    });
    unroll<kCount>([&](auto i) RKNN_INLINE_LAMBDA { vectors[i] = next[i]; });
  });
}

// Rows of consecutive bytes.
struct Lines {
  uint8_t* data;
  int64_t stride;

  uint8_t* operator[](int64_t line) const { return data + line * stride; }
  Lines from(int64_t line, int64_t byte) const { return {(*this)[line] + byte, stride}; }
  uint8_t* operator()(int64_t line) const { return (*this)[line]; }
};

// Interleaves, kUnit elements at a time, the low or the high half of each kSpan elements.
template <int kUnit, int kSpan, int kHalf, class V>
RKNN_INLINE V zip_spans(V a, V b) {
  constexpr int kCount = sizeof(V) / sizeof(a[0]);
  return shuffle<[](int i) {
    const int unit = i % kSpan / kUnit;
    return i / kSpan * kSpan + kHalf * kSpan / 2 + unit / 2 * kUnit + i % kUnit + unit % 2 * kCount;
  }>(a, b);
}

// Loads kSpan / kUnit vectors, and stores the transpose of each square that lies along them.
// from(i) and to(i) are the addresses of vector i.
template <int kUnit, int kSpan, class V>
RKNN_INLINE void transpose_squares(auto from, auto to) {
  constexpr int kSide = kSpan / kUnit;
  V lines[kSide], zipped[kSide];
  unroll<kSide>([&](auto i) RKNN_INLINE_LAMBDA { lines[i] = load<V>(from(i)); });
  unroll<__builtin_ctz(kSide)>([&](auto) RKNN_INLINE_LAMBDA {
    unroll<kSide / 2>([&](auto i) RKNN_INLINE_LAMBDA {
      zipped[2 * i] = zip_spans<kUnit, kSpan, 0>(lines[i], lines[i + kSide / 2]);
      zipped[2 * i + 1] = zip_spans<kUnit, kSpan, 1>(lines[i], lines[i + kSide / 2]);
    });
    unroll<kSide>([&](auto i) RKNN_INLINE_LAMBDA { lines[i] = zipped[i]; });
  });
  unroll<kSide>([&](auto i) RKNN_INLINE_LAMBDA { store(to(i), lines[i]); });
}

// A square of units of 8 bytes or more, one vector a side.
template <int kBytes>
RKNN_INLINE void transpose_units(auto from, auto to) {
  transpose_squares<kBytes / 8, kVectorBytes / 8, Vector<uint64_t>>(from, to);
}

// A patch is a few lines of a cache line each. It is small so that its loads from one matrix and
// its stores to the other overlap: on a Zen 5, that is twice as fast as working in blocks of 16 KB.
constexpr int kPatchWidth = 64;

// The rows of a patch's transpose, in bands: each has those that 16 bytes of a line stand for.
struct Bands {
  uint8_t* first[kPatchWidth / 16];
  int64_t stride;  // the length of a row, unless that is 64 bytes
};

// Moves a patch to or from its transpose, whose rows have kRowBytes. Narrow shuffles stay within 16
// bytes on x86, so there the 16-byte pieces of a wider vector are put in place by a second pass.
template <bool kToBands, class T, int kRowBytes>
RKNN_INLINE void transpose_patch(Lines patch, const Bands bands) {
  constexpr int kSide = 16 / sizeof(T), kSquares = kRowBytes / 16, kPieces = kVectorBytes / 16;
  const int64_t stride = kRowBytes < kPatchWidth ? kRowBytes : bands.stride;
  for (int band = 0; band < kPatchWidth / 16; band += kPieces) {
    alignas(64) uint8_t buffer[kSide * kSquares * kVectorBytes];
    const Lines between =
        kPieces > 1 ? Lines{buffer, kSquares * kVectorBytes} : Lines{bands.first[band], stride};
    const auto zip_squares = [&]() RKNN_INLINE_LAMBDA {
      for (int square = 0; square < kSquares; ++square) {
        const Lines lines = patch.from(square * kSide, band * 16),
                    rows = between.from(0, square * kVectorBytes);
        transpose_squares<1, kSide, Vector<T>>(kToBands ? lines : rows, kToBands ? rows : lines);
      }
    };
    if constexpr (kToBands) zip_squares();
    for (int piece = 0; kPieces > 1 && piece < kSide * kSquares; piece += kPieces) {
      const Lines vectors{buffer + piece * kVectorBytes, kVectorBytes};
      const auto rows = [&](int i) RKNN_INLINE_LAMBDA {
        return bands.first[band + i] + piece / kSquares * stride + piece % kSquares * 16;
      };
      kToBands ? transpose_units<16>(vectors, rows) : transpose_units<16>(rows, vectors);
    }
    if constexpr (!kToBands) zip_squares();
  }
}

}  // namespace
}  // namespace rknn
