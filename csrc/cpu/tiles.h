// The two K loops. In one a lane is a channel; in the other a vector runs along a channel.
#pragma once

#include <bit>

#include "cpu/kernels.h"
#include "cpu/math.h"

namespace rknn::cpu {
namespace {

// Spreads a tile's prefetches evenly over `pairs` of them. They stop in L2 unless the weights are
// read in place, as a panel needs L1 for itself. On x86 they always do: L2 keeps more misses in
// flight, which makes eight rows 30% faster on a Zen 4.
template <bool kInPlace>
class Prefetcher {
#if RKNN_NEON
  static constexpr int kLocality = kInPlace ? 3 : 2;
#else
  static constexpr int kLocality = 2;
#endif

 public:
  RKNN_INLINE Prefetcher(const Ahead& ahead, uint32_t pairs)
      : runs_{uintptr_t(ahead.runs[0]), uintptr_t(ahead.runs[1])},
        step_(min<uint32_t>(64, pairs ? (uint32_t(ahead.bytes) + pairs - 1) / pairs : 0)) {}

  // Issues share kIndex, of kShares, of kPairs pairs.
  template <int kPairs, int kIndex = 0, int kShares = 1>
  RKNN_INLINE void advance() {
    unroll<(kIndex + 1) * kPairs / kShares - kIndex * kPairs / kShares>(
        [&](auto) RKNN_INLINE_LAMBDA {
          unroll<2>([&](auto i) RKNN_INLINE_LAMBDA {
            __builtin_prefetch(reinterpret_cast<const void*>(runs_[i]), 0, kLocality);
            runs_[i] += step_;
          });
        });
  }

 private:
  uintptr_t runs_[2], step_;
};

template <int kRows, int kVectors, class Body>
RKNN_INLINE void each_sum(Body body) {
  unroll<kRows * kVectors>([&](auto i) RKNN_INLINE_LAMBDA { body(i / kVectors, i % kVectors); });
}

// What the sums of `row` from `channel` on are added to.
template <class V>
RKNN_INLINE V earlier_sums(const Tile& tile, int row, int channel) {
  if (tile.starts) return V(tile.starts[row] + Vector<uint32_t, sizeof(V) / 4>{});
  return load<V>(tile.sums + row * tile.sums_stride + channel);
}

constexpr int fitting(int budget, int rows, int most) {
  return min<int>(most, std::bit_floor(unsigned(max(1, budget / rows))));
}

// For panels and stepped weights: no horizontal sum, and each decoded vector serves every row.
template <class Source, int kRows, int kBudget>
void lane_tile(const Tile& arguments) {
  using Sum = typename Source::Sum;
  constexpr int kVectors = fitting(kBudget, kRows, kBlockN / kLanes);
  constexpr int kPasses = kBlockN / (kVectors * kLanes);
  constexpr int kRun = Source::kPerWord == 4 ? kGroupK : 8;  // of K, that is unrolled
  constexpr int kWords = kRun / Source::kPerWord;
  constexpr int kRunBytes = kRun / Source::kPerLine * kLineBytes;
  // Stepped weights come from memory at the rate that they are read, and panels much more slowly.
  constexpr bool kStepped = Source::kPerLine == 8;
  constexpr int kPrefetches = max(1, kStepped ? kRunBytes / 128 / kPasses : kRun * kLanes / 128);

  const Tile tile = arguments;
  Prefetcher<kStepped> prefetcher(tile.ahead,
                                  kPasses * tile.groups * (kGroupK / kRun) * kPrefetches);
#pragma GCC unroll 1
  for (int channel = 0; channel < kBlockN; channel += kVectors * kLanes) {
    const auto* input = static_cast<const typename Source::Scalar*>(tile.input);
    const uint8_t* weights = tile.weights.data + 4 * channel;
    Sum sums[kRows][kVectors] = {};
    int64_t group = 0;
    do {
      typename Source::Steps steps[kVectors];
      typename Source::Partial partials[kRows][kVectors];
      if constexpr (kStepped) {
        const int8_t* from = tile.weights.steps + group * kBlockN + channel;
        __builtin_prefetch(from + 8 * kBlockN);
        unroll<kVectors>(
            [&](auto v) RKNN_INLINE_LAMBDA { steps[v] = Source::read_steps(from + v * kLanes); });
      }
      each_sum<kRows, kVectors>([&](int r, int v) RKNN_INLINE_LAMBDA {
        partials[r][v] = Source::open(
            sums[r][v], Source::kOffsetsGroups ? tile.group_offsets + group * kRows + r : nullptr);
      });
#pragma GCC unroll 1
      for (int run = 0; run < kGroupK / kRun; ++run, input += kRun, weights += kRunBytes) {
        unroll<kWords>([&](auto word) RKNN_INLINE_LAMBDA {
          prefetcher.template advance<kPrefetches, word, kWords>();
          Sum decoded[kVectors];
          unroll<kVectors>([&](auto v) RKNN_INLINE_LAMBDA {
            decoded[v] = Source::template word<word>(weights + v * kVectorBytes, steps[v]);
          });
          each_sum<kRows, kVectors>([&](int r, int v) RKNN_INLINE_LAMBDA {
            partials[r][v] =
                Source::template dot_word<word>(partials[r][v], decoded[v], input + r * kGroupK);
          });
        });
      }
      input += (kRows - 1) * kGroupK;
      each_sum<kRows, kVectors>([&](int r, int v) RKNN_INLINE_LAMBDA {
        sums[r][v] = Source::close(sums[r][v], partials[r][v], steps[v]);
      });
    } while (++group < tile.groups);

    each_sum<kRows, kVectors>([&](int r, int v) RKNN_INLINE_LAMBDA {
      const int first = channel + v * kLanes;
      store(tile.sums + r * tile.sums_stride + first,
            Source::finish(sums[r][v]) + earlier_sums<Sum>(tile, r, first));
    });
  }
}

// Adds neighbouring lanes, kLevels times over. The totals fill the first vectors, in order.
template <int kLevels, int kCount, class V>
RKNN_INLINE void fold(V* sums) {
  if constexpr (kLevels > 0) {
    unroll<(kCount + 1) / 2>([&](auto i) RKNN_INLINE_LAMBDA {
      const V a = sums[2 * i], b = sums[min(2 * i + 1, kCount - 1)];
      sums[i] = unzip<0>(a, b) + unzip<1>(a, b);
    });
    fold<kLevels - 1, (kCount + 1) / 2>(sums);
  }
}

// Where the vector at `depth` within a group starts.
template <class Stored>
RKNN_INLINE const Stored* weights_at(const Block& block, const uint8_t* group, int channel,
                                     int depth) {
  return reinterpret_cast<const Stored*>(group + channel * block.channel +
                                         depth / 16 * block.half) +
         depth % 16;
}

// Native tiles of the usual size hold this many channels by 32.
template <class Stored>
constexpr int kUsualTileN = 32 / sizeof(Stored);

template <class Stored>
RKNN_INLINE bool has_usual_tiles(const Block& block) {
  return block.channel == kGroupK * sizeof(Stored) &&
         block.group == kUsualTileN<Stored> * block.channel;
}

// The same block, with strides that the compiler knows.
template <class Stored>
RKNN_INLINE Block with_usual_tiles(Block block) {
  block.channel = kGroupK * sizeof(Stored);
  block.group = kUsualTileN<Stored> * block.channel, block.half = block.channel / 2;
  return block;
}

// Reading in order, a Zen 5 needs no help with DRAM, and from its caches is 40% faster without.
constexpr bool kStreamsOneRow = kLanes == 16;

// For native tiles and plain [N, K] weights, read in place: one horizontal sum for each output.
// Usual tiles take more channels at once, and so read memory more nearly in order: with one row,
// that is a fifth faster on a Zen 5.
template <class Math, class Stored, int kRows, int kBudget, bool kUsual = false>
void dot_tile(const Tile& arguments) {
  using Sum = typename Math::Sum;
  constexpr int kShared = kLanes * Math::kPerWord / Math::kPerVector;  // channels in a vector
  constexpr int kVectors = fitting(kBudget, kRows, (kUsual ? kUsualTileN<Stored> : 8) / kShared);
  constexpr int kChannels = kVectors * kShared;
  constexpr bool kInOrder = kUsual && kChannels == kUsualTileN<Stored> && kStreamsOneRow;
  constexpr int kPrefetches =
      kInOrder ? 0 : max<int>(1, kChannels * kGroupK * sizeof(Stored) / 128);

  if (!kUsual && has_usual_tiles<Stored>(arguments.weights)) {
    return dot_tile<Math, Stored, kRows, kBudget, true>(arguments);
  }
  const Tile tile = arguments;
  const Block block = kUsual ? with_usual_tiles<Stored>(tile.weights) : tile.weights;
  Prefetcher<true> prefetcher(tile.ahead, kBlockN / kChannels * tile.groups * kPrefetches);
#pragma GCC unroll 1
  for (int channel = 0; channel < kBlockN; channel += kChannels) {
    const auto* input = static_cast<const typename Math::Scalar*>(tile.input);
    const uint8_t* weights =
        block.data + arguments.weights.octets[channel / 8] + channel % 8 * block.channel;
    Sum sums[kRows * kVectors] = {};
    int64_t groups = tile.groups;
    do {
      // A few vectors are decoded at a time, which leaves the other registers to the sums.
      constexpr int kBatch = min(kVectors, 4), kBatches = kVectors / kBatch;
      constexpr int kSteps = kBatches * kGroupK / Math::kPerVector;
      unroll<kSteps>([&](auto step) RKNN_INLINE_LAMBDA {
        constexpr int kDepth = step / kBatches * Math::kPerVector,
                      kFirst = step % kBatches * kBatch;
        prefetcher.template advance<kPrefetches, step, kSteps>();
        Sum decoded[kBatch];
        unroll<kBatch>([&](auto v) RKNN_INLINE_LAMBDA {
          const Stored* from = weights_at<Stored>(block, weights, (kFirst + v) * kShared, kDepth);
          decoded[v] = Math::arrange(Math::read(from, block.channel));
        });
        each_sum<kRows, kBatch>([&](int r, int v) RKNN_INLINE_LAMBDA {
          Sum& sum = sums[r * kVectors + kFirst + v];
          sum = Math::dot(sum, decoded[v], Math::read_input(input + r * kGroupK + kDepth));
        });
      });
      input += kRows * kGroupK, weights += block.group;
    } while (--groups);

    fold<std::countr_zero(unsigned(kLanes / kShared)), kRows * kVectors>(sums);
    constexpr int kPiece = min(kChannels, kLanes);
    using Lane = std::remove_cvref_t<decltype(sums[0][0])>;
    Lane totals[round_up(kRows * kChannels, kLanes)];
    unroll<ceil_div(kRows * kChannels, kLanes)>(
        [&](auto i) RKNN_INLINE_LAMBDA { store(totals + i * kLanes, sums[i]); });
    each_sum<kRows, kChannels / kPiece>([&](int r, int piece) RKNN_INLINE_LAMBDA {
      using Piece = Vector<Lane, kPiece>;
      const int first = channel + piece * kPiece;
      store(tile.sums + r * tile.sums_stride + first,
            load<Piece>(totals + r * kChannels + piece * kPiece) +
                earlier_sums<Piece>(tile, r, first));
    });
  }
}

}  // namespace
}  // namespace rknn::cpu
