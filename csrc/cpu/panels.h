// Changes of layout: every weight format to panels, and the 4-bit ones to int8.
#pragma once

#include "core/bytes.h"
#include "core/transpose.h"
#include "cpu/tiles.h"

namespace rknn::cpu {
namespace {

template <class Math>
RKNN_INLINE void store_words(void* panel, int64_t depth, int channel, typename Math::Sum words) {
  store(static_cast<uint8_t*>(panel) + depth / Math::kPerWord * kLineBytes + 4 * channel,
        Math::arrange(words));
}

// One word of each channel, from at(0), at(1), ...: vectors of the channels' weights at each depth.
template <class Math, class At>
RKNN_INLINE typename Math::Sum gather_word(At at) {
  if constexpr (Math::kPerWord == 1) {
    return __builtin_convertvector(at(std::integral_constant<int, 0>{}), F32);
  } else {
    constexpr int kBits = 32 / Math::kPerWord;
    U32 word{};
    unroll<Math::kPerWord>(
        [&](auto i) RKNN_INLINE_LAMBDA { word |= (U32(at(i)) & ((1 << kBits) - 1)) << i * kBits; });
    return word;
  }
}

template <class Math, class Stored, bool kUsual = false>
void panel_from_channels(const Block& arguments, int64_t groups, void* panel) {
  constexpr int kWords = Math::kPerVector / Math::kPerWord, kShared = kLanes / kWords;
  if (!kUsual && has_usual_tiles<Stored>(arguments))
    return panel_from_channels<Math, Stored, true>(arguments, groups, panel);
  const Block block = kUsual ? with_usual_tiles<Stored>(arguments) : arguments;
  for (int64_t group = 0; group < groups; ++group) {
    for (int channel = 0; channel < kBlockN; channel += kLanes) {
      const uint8_t* octets[ceil_div(kLanes, 8)];
      unroll<ceil_div(kLanes, 8)>([&](auto i) RKNN_INLINE_LAMBDA {
        octets[i] = block.data + group * block.group + arguments.octets[channel / 8 + i] +
                    channel % 8 * block.channel;
      });
      uint8_t* lines =
          static_cast<uint8_t*>(panel) + group * (kGroupK / Math::kPerWord) * kLineBytes;
      unroll<kGroupK / Math::kPerVector>([&](auto part) RKNN_INLINE_LAMBDA {
        constexpr int kDepth = part * Math::kPerVector;
        typename Math::Sum vectors[kWords];
        unroll<kWords>([&](auto i) RKNN_INLINE_LAMBDA {
          constexpr int kChannel = i * kShared;
          vectors[i] = Math::read(
              weights_at<Stored>(block, octets[kChannel / 8], kChannel % 8, kDepth), block.channel);
        });
        transpose(vectors);
        unroll<kWords>([&](auto i) RKNN_INLINE_LAMBDA {
          store_words<Math>(lines, kDepth + i * Math::kPerWord, channel, vectors[i]);
        });
      });
    }
  }
}

// Calls visit(group, channel, steps, line) for each vector of channels; line(j) loads its nibbles.
template <class Visit>
RKNN_INLINE void each_stepped_group(const Block& arguments, int64_t groups, Visit visit) {
  const Block block = arguments;
  for (int64_t group = 0; group < groups; ++group) {
    for (int channel = 0; channel < kBlockN; channel += kLanes) {
      const uint8_t* lines = block.data + group * 4 * kLineBytes + 4 * channel;
      visit(group, channel, block.steps + group * kBlockN + channel,
            [=](int j) RKNN_INLINE_LAMBDA { return load<U32>(lines + j * kLineBytes); });
    }
  }
}

// Word kWord of a group, as int8.
template <int kWord>
RKNN_INLINE U32 expanded_word(const Expander& expander, auto line) {
  return expander.expand<kWord % 2>(line(kWord / 2)) ^ 0x80808080;
}

template <class Math>
void panel_from_stepped(const Block& block, int64_t groups, void* panel) {
  each_stepped_group(block, groups,
                     [=](int64_t group, int channel, const int8_t* steps, auto line)
                         RKNN_INLINE_LAMBDA {
                           const Expander expander(steps);
                           const I32 step = load_ints(steps);
                           unroll<kGroupK / Math::kPerWord>([&](auto word) RKNN_INLINE_LAMBDA {
                             constexpr int kDepth = word * Math::kPerWord;
                             typename Math::Sum words;
                             if constexpr (Math::kPerWord == 4) {
                               words = expanded_word<word>(expander, line);
                             } else {
                               words = gather_word<Math>([&](auto i) RKNN_INLINE_LAMBDA {
                                 return nibble_at<(kDepth + i) % 8>(line(kDepth / 8)) * step;
                               });
                             }
                             store_words<Math>(panel, group * kGroupK + kDepth, channel, words);
                           });
                         });
}

void expand_stepped_block(const Block& from, int64_t groups, const Block& target) {
  const Block to = target;
  each_stepped_group(
      from, groups,
      [=](int64_t group, int channel, const int8_t* steps, auto line) RKNN_INLINE_LAMBDA {
        constexpr int kWords = min(kLanes, 8), kShared = kLanes / kWords;
        const Expander expander(steps);
        unroll<8 / kWords>([&](auto part) RKNN_INLINE_LAMBDA {
          U32 vectors[kWords];
          unroll<kWords>([&](auto i) RKNN_INLINE_LAMBDA {
            vectors[i] = expanded_word<part * kWords + i>(expander, line);
          });
          transpose<true>(vectors);
          // Every chip's int8 tile holds at least 16 channels.
          auto* first = const_cast<uint8_t*>(to.data) + group * to.group +
                        target.octets[channel / 8] + channel % 8 * kGroupK;
          unroll<kWords>([&](auto i) RKNN_INLINE_LAMBDA {
            store(first + i * kShared * kGroupK + part * kVectorBytes, vectors[i]);
          });
        });
      });
}

// One line of a panel, from kPerWord rows of 32 channels that lie `stride` apart.
template <class Math, class Stored>
RKNN_INLINE void line_from_rows(const Stored* rows, int64_t stride, uint8_t* line) {
#if RKNN_AVX512
  if constexpr (Math::kPerWord == 4) {
    // Bytes interleave only within 16, so each 16 first gets the channels that will end up there.
    const auto row = [&](int i) RKNN_INLINE_LAMBDA {
      const U32 words = U32(_mm512_castsi256_si512(load<__m256i>(rows + i * stride)));
      return __m512i(shuffle<[](int lane) { return lane / 4 + lane % 2 * 4; }>(words, words));
    };
    const __m512i low = _mm512_unpacklo_epi8(row(0), row(1)),
                  high = _mm512_unpacklo_epi8(row(2), row(3));
    store_words<Math>(line, 0, 0, U32(_mm512_unpacklo_epi16(low, high)));
    return store_words<Math>(line, 0, kLanes, U32(_mm512_unpackhi_epi16(low, high)));
  }
#endif
  if constexpr (Math::kPerWord == 4 && kLanes == 4) {
    unroll<2>([&](auto half) RKNN_INLINE_LAMBDA {
      Vector<int8_t> vectors[4];
      unroll<4>([&](auto i) RKNN_INLINE_LAMBDA {
        vectors[i] = load<Vector<int8_t>>(rows + i * stride + 16 * half);
      });
      transpose<true>(vectors);
      unroll<4>([&](auto i) RKNN_INLINE_LAMBDA {
        store_words<Math>(line, 0, 16 * half + 4 * i, U32(vectors[i]));
      });
    });
  } else {
    unroll<kBlockN / kLanes>([&](auto v) RKNN_INLINE_LAMBDA {
      store_words<Math>(line, 0, v * kLanes, gather_word<Math>([&](auto i) RKNN_INLINE_LAMBDA {
                          if constexpr (Math::kPerWord == 1)
                            return load_floats(rows + v * kLanes);
                          else
                            return load_ints(rows + i * stride + v * kLanes);
                        }));
    });
  }
}

// Walks along the rows of B, so that each is read once and in order.
template <class Math, class Stored>
void panels_from_columns_of(const Weights& weights, int64_t column, int64_t blocks, int64_t depth,
                            int64_t groups, void* panels) {
  constexpr int kRowsAhead = 16;
  const int64_t lines = groups * kGroupK / Math::kPerWord, stride = weights.k_stride;
  const int64_t whole_blocks = min(blocks, (weights.n - column) / kBlockN);
  for (int64_t line = 0; line < lines; ++line, depth += Math::kPerWord) {
    const int64_t rows = min<int64_t>(Math::kPerWord, weights.k - depth);
    const Stored* from =
        reinterpret_cast<const Stored*>(weights.data) + (rows > 0 ? depth * stride + column : 0);
    uint8_t* to = static_cast<uint8_t*>(panels) + line * kLineBytes;
    int64_t block = 0;
    for (; rows == Math::kPerWord && block < whole_blocks; ++block) {
      unroll<Math::kPerWord>([&](auto i) RKNN_INLINE_LAMBDA {
        __builtin_prefetch(from + (kRowsAhead + i) * stride + block * kBlockN, 0, 2);
      });
      line_from_rows<Math>(from + block * kBlockN, stride, to + block * lines * kLineBytes);
    }
    for (; block < blocks; ++block) {
      Stored edge[Math::kPerWord * kBlockN] = {};
      const int64_t width = min<int64_t>(kBlockN, weights.n - column - block * kBlockN);
      for (int64_t i = 0; i < rows; ++i) {
        std::memcpy(edge + i * kBlockN, from + i * stride + block * kBlockN,
                    width * sizeof(Stored));
      }
      line_from_rows<Math>(edge, kBlockN, to + block * lines * kLineBytes);
    }
  }
}

template <class Math>
void panels_from_columns(const Weights& weights, int64_t column, int64_t blocks, int64_t depth,
                         int64_t groups, void* panels) {
  if constexpr (Math::kPerWord == 1) {
    if (weights.encoding == Encoding::kFloat16) {
      return panels_from_columns_of<Math, Half>(weights, column, blocks, depth, groups, panels);
    }
  }
  panels_from_columns_of<Math, int8_t>(weights, column, blocks, depth, groups, panels);
}

void scale_panel(const Gemm& gemm, int64_t column, int64_t depth, int64_t groups, float* panel) {
  const GroupScales& scales = gemm.groups;
  const int64_t n = gemm.weights.n, end = min(depth + groups * kGroupK, gemm.weights.k);
  for (int64_t start = depth, stop; start < end; start = stop) {
    const int64_t index = start / scales.size;
    stop = min(end, (index + 1) * scales.size);
    for (int64_t first = column; first < min(n, column + kBlockN); first += kLanes) {
      const F32 scale = load_floats(scales.scales + index * n + first, n - first);
      const F32 zero = scales.zero_points
                           ? load_floats(scales.zero_points + index * n + first, n - first)
                           : F32{};
      for (int64_t k = start; k < stop; ++k) {
        float* weights = panel + (k - depth) * kBlockN + first - column;
        store(weights, (load<F32>(weights) - zero) * scale);
      }
    }
  }
}

// A block's 32 channels of 16 bytes are consecutive in every chip's int4 tile.
void widen_int4(const Block& block, int64_t groups, int8_t* to) {
  constexpr int kCount = kBlockN * kGroupK;
  for (int64_t group = 0; group < groups; ++group, to += kCount)
    unpack_nibbles(block.data + group * block.group, reinterpret_cast<uint8_t*>(to), kCount, true);
}

}  // namespace
}  // namespace rknn::cpu
