// Attention without a score matrix, in two forms. With many rows, each lane is a query: the softmax
// needs no horizontal step, and keys and values are broadcast as they lie in the cache. With few,
// lanes run along the head's width.
#include <limits>

#include "core/functions.h"
#include "core/scratch.h"
#include "core/transpose.h"
#include "fused/kernels.h"
#include "fused/lines.h"

namespace rknn::fused {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();

// A tile of kTileRows x kBlockVectors sums, with its operands, fills the registers.
#if RKNN_AVX512 || RKNN_NEON
constexpr int kBlockVectors = 4;
#else
constexpr int kBlockVectors = 3;
#endif
constexpr int kTileRows = 4;
constexpr int64_t kBlockKeys = 64;

struct Floats {
  const float* data;
  int64_t row_stride;
};

// Keys or values as floats, each row readable to a whole vector. `spare` has room for a block.
RKNN_INLINE Floats floats_of(const HeadGroup& group, const Operand& cache, int64_t first,
                             int64_t count, float* spare) {
  const int64_t width = cache.width(), padded = round_up(width, kLanes), stride = cache.strides[2];
  const char* start = cache.line(group.batch, group.key_head, first).data;
  if (cache.element == Element::kFloat32 && width == padded)
    return {reinterpret_cast<const float*>(start), stride};
  with_float_type(DType(cache.element), [&]<class T>(T) RKNN_INLINE_LAMBDA {
    for (int64_t key = 0; key < count; ++key) {
      const T* from = reinterpret_cast<const T*>(start) + key * stride;
      for (int64_t i = 0; i < width; i += kLanes)
        store(spare + key * padded + i, load_floats(from + i, width - i));
    }
  });
  return {spare, padded};
}

// What the mask adds to the scores of keys [index, index + kLanes), below `end`.
RKNN_INLINE F32 mask_bias(const Line& mask, int64_t index, int64_t end) {
  const F32 values = read(mask, index, end);
  return mask.element != Element::kBool ? values : values == 0.0f ? splat(kHidden) : F32{};
}

// Scores are taken relative to the top one. A row that sees nothing has none, and gives zeros.
RKNN_INLINE F32 reference_of(F32 top) { return top == kHidden ? F32{} : top; }
RKNN_INLINE F32 inverse_of(F32 total) { return total == 0.0f ? F32{} : 1.0f / total; }

// c[row] = c[row] * keep + the sum over i of a[row * row_step + i * depth_step] * b[i], where the
// rows of b and c are kVectors long. Null `keep` starts from zero.
template <int kVectors>
struct TileProduct {
  const float* a;
  int64_t row_step, depth_step, depth;
  const float* b;
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  const F32* keep;

  template <int kRows>
  RKNN_INLINE void tile(int64_t row) const {
    F32 sums[kRows][kVectors];
    const auto each = [&](auto body) RKNN_INLINE_LAMBDA {
      unroll<kRows * kVectors>([&](int i) RKNN_INLINE_LAMBDA { body(i / kVectors, i % kVectors); });
    };
    float* const to = c + row * c_stride;
    each([&](int r, int v) RKNN_INLINE_LAMBDA {
      sums[r][v] = keep ? load<F32>(to + r * c_stride + v * kLanes) * keep[v] : F32{};
    });
    const float *left = a + row * row_step, *right = b;
    for (int64_t i = 0; i < depth; ++i, left += depth_step, right += b_stride) {
      each([&](int r, int v) RKNN_INLINE_LAMBDA {
        sums[r][v] =
            multiply_add(splat(left[r * row_step]), load<F32>(right + v * kLanes), sums[r][v]);
      });
    }
    each([&](int r, int v)
             RKNN_INLINE_LAMBDA { store(to + r * c_stride + v * kLanes, sums[r][v]); });
  }

  [[gnu::noinline]] void run(int64_t rows) const {
    const TileProduct self = *this;  // stores cannot alias a local
    int64_t row = 0;
    for (; row + kTileRows <= rows; row += kTileRows) self.template tile<kTileRows>(row);
    if (rows - row == 3) self.template tile<3>(row);
    if (rows - row == 2) self.template tile<2>(row);
    if (rows - row == 1) self.template tile<1>(row);
  }
};

// Calls body(count) with a compile-time count from 1 to kBlockVectors.
template <class Body>
RKNN_INLINE void with_vectors(int64_t count, Body body) {
  unroll<kBlockVectors>([&](auto index) RKNN_INLINE_LAMBDA {
    if (count == index + 1) body(std::integral_constant<int, index + 1>{});
  });
}

// Calls put(column, v, lanes) for each column below `width`, where `lanes` holds that column of
// rows [v * kLanes, (v + 1) * kLanes), and get(row, column) gives a row's values from a column on.
template <class Get, class Put>
RKNN_INLINE void by_columns(int64_t rows, int64_t width, Get get, Put put) {
  for (int v = 0; v * kLanes < rows; ++v) {
    for (int64_t column = 0; column < width; column += kLanes) {
      F32 square[kLanes];
      for (int r = 0; r < kLanes; ++r)
        square[r] = v * kLanes + r < rows ? get(v * kLanes + r, column) : F32{};
      transpose(square);
      for (int i = 0; i < min<int64_t>(kLanes, width - column); ++i) put(column + i, v, square[i]);
    }
  }
}

// Which keys the rows of a block see.
template <int kVectors>
struct BlockMask {
  BlockMask(const HeadGroup& group, int64_t first_row, int64_t rows) : rows(rows) {
    const Attention& attention = group.attention;
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t row = first_row + r;
      const Visible seen = visible_keys(attention, group.batch, group.head(row), group.query(row));
      begins[r / kLanes][r % kLanes] = seen.begin;
      ends[r / kLanes][r % kLanes] = seen.end;
      if (attention.mask.rank) lines[r] = group.line(attention.mask, row);
      if (seen.begin < seen.end) any = {min(any.begin, seen.begin), max(any.end, seen.end), false};
      all = {max(all.begin, seen.begin), min(all.end, seen.end), all.plain && seen.plain};
    }
  }

  RKNN_INLINE void apply(F32* scores, int64_t first, int64_t count) const {
    if (!all.plain) {
      by_columns(
          rows, count,
          [&](int64_t r, int64_t key) { return mask_bias(lines[r], first + key, first + count); },
          [&](int64_t key, int v, F32 bias) { scores[key * kVectors + v] += bias; });
    } else if (first < all.begin || first + count > all.end) {
      for (int64_t key = 0; key < count; ++key) {
        const I32 position = splat(int32_t(first + key));
        for (int v = 0; v < kVectors; ++v) {
          F32& score = scores[key * kVectors + v];
          score = position < begins[v] ? splat(kHidden) : score;
          score = position < ends[v] ? score : splat(kHidden);
        }
      }
    }
  }

  int64_t rows;
  I32 begins[kVectors] = {}, ends[kVectors] = {};
  Line lines[kVectors * kLanes];
  Visible any{std::numeric_limits<int64_t>::max(), 0, false};
  Visible all{0, std::numeric_limits<int64_t>::max(), true};
};

thread_local Scratch scratch;

template <int kVectors>
void attend_lanes(const HeadGroup& group, int64_t first_row, int64_t rows) {
  constexpr int kRows = kVectors * kLanes;
  const Attention& attention = group.attention;
  const int64_t depth = attention.key.width(), width = round_up(attention.value.width(), kLanes);
  const int64_t spare_floats = kBlockKeys * max(round_up(depth, kLanes), width);
  F32* queries = scratch.get<F32>((depth + kBlockKeys + width) * kVectors + spare_floats / kLanes);
  F32* scores = queries + depth * kVectors;
  F32* sums = scores + kBlockKeys * kVectors;
  const auto floats = [](F32* vectors) { return reinterpret_cast<float*>(vectors); };
  float* spare = floats(sums + width * kVectors);

  Line lines[kRows];
  for (int64_t r = 0; r < rows; ++r) lines[r] = group.line(attention.query, first_row + r);
  by_columns(
      rows, depth, [&](int64_t r, int64_t i) { return read(lines[r], i, depth); },
      [&](int64_t i, int v, F32 lanes) { queries[i * kVectors + v] = lanes * attention.scale; });
  std::memset(sums, 0, width * kRows * sizeof(float));

  const BlockMask<kVectors> mask(group, first_row, rows);
  F32 top[kVectors], total[kVectors] = {}, keep[kVectors];
  for (F32& lanes : top) lanes = splat(kHidden);
  for (int64_t first = mask.any.begin; first < mask.any.end; first += kBlockKeys) {
    const int64_t count = min(kBlockKeys, mask.any.end - first);
    const Floats keys = floats_of(group, attention.key, first, count, spare);
    TileProduct<kVectors>{keys.data, keys.row_stride, 1,     depth,  floats(queries),
                          kRows,     floats(scores),  kRows, nullptr}
        .run(count);
    mask.apply(scores, first, count);
    for (int v = 0; v < kVectors; ++v) {
      F32 new_top = top[v], added{};
      for (int64_t key = 0; key < count; ++key) new_top = max(new_top, scores[key * kVectors + v]);
      const F32 reference = reference_of(new_top);
      for (int64_t key = 0; key < count; ++key)
        added += scores[key * kVectors + v] = exp(scores[key * kVectors + v] - reference);
      keep[v] = exp(top[v] - reference);
      total[v] = total[v] * keep[v] + added;
      top[v] = new_top;
    }
    const Floats values = floats_of(group, attention.value, first, count, spare);
    TileProduct<kVectors>{
        values.data, 1, values.row_stride, count, floats(scores), kRows, floats(sums), kRows, keep}
        .run(width);
  }

  for (int64_t r = 0; r < rows; ++r) lines[r] = group.line(attention.out, first_row + r);
  for (F32& lanes : total) lanes = inverse_of(lanes);
  by_columns(
      width, rows,
      [&](int64_t i, int64_t r) { return sums[i * kVectors + r / kLanes] * total[r / kLanes]; },
      [&](int64_t r, int v, F32 lanes) {
        write(lines[r], v * kLanes, attention.value.width(), lanes);
      });
}

void attend_block(const HeadGroup& group, int64_t first_row, int64_t rows) {
  with_vectors(ceil_div(rows, kLanes),
               [&](auto vectors) { attend_lanes<vectors>(group, first_row, rows); });
}

// Lane i of the result is the total of parts[i].
template <int kSize = kLanes / 2>
RKNN_INLINE F32 totals_of(F32 (&parts)[kLanes]) {
  unroll<kSize>([&](auto r) RKNN_INLINE_LAMBDA {
    const F32 a = parts[r], b = parts[r + kSize];
    parts[r] = shuffle<[](int i) { return i & kSize ? i - kSize + kLanes : i; }>(a, b) +
               shuffle<[](int i) { return i & kSize ? i + kLanes : i + kSize; }>(a, b);
  });
  if constexpr (kSize > 1)
    return totals_of<kSize / 2>(parts);
  else
    return parts[0];
}

// One query against up to kLanes keys; the last key fills the other lanes.
RKNN_INLINE F32 scores_of(const float* query, int64_t depth, Floats keys, int64_t count) {
  F32 parts[kLanes] = {};
  for (int64_t i = 0; i < depth; i += kLanes) {
    const F32 lanes = load<F32>(query + i);
    const float* from = keys.data + i;
    unroll<kLanes>([&](int key) RKNN_INLINE_LAMBDA {
      parts[key] = multiply_add(lanes, load<F32>(from), parts[key]);
      from += key + 1 < count ? keys.row_stride : 0;
    });
  }
  return totals_of(parts);
}

// Turns a row's scores into weights, and writes its top score and their total to `summary`.
void soften(const HeadGroup& group, int64_t row, int64_t first, int64_t count, float* scores,
            float* summary) {
  const Attention& attention = group.attention;
  const int32_t seen = attention.causal ? min(count, group.query(row) + 1 - first) : count;
  const Line mask = attention.mask.rank ? group.line(attention.mask, row) : Line{};
  F32 top = splat(kHidden), total{};
  for (int32_t key = 0; key < count; key += kLanes) {
    F32 lanes = load<F32>(scores + key);
    if (mask.data) lanes += mask_bias(mask, first + key, first + count);
    lanes = lane_numbers() < seen - key ? lanes : splat(kHidden);
    store(scores + key, lanes);
    top = max(top, lanes);
  }
  summary[0] = reduce_max(top);
  const F32 reference = reference_of(splat(summary[0]));
  for (int64_t key = 0; key < count; key += kLanes) {
    const F32 weights = exp(load<F32>(scores + key) - reference);
    store(scores + key, weights);
    total += weights;
  }
  summary[1] = reduce_sum(total);
}

// A decode step meets its cache in DRAM, in runs too short for the hardware to learn.
RKNN_INLINE void prefetch(const HeadGroup& group, const Operand& cache, int64_t first,
                          int64_t count) {
  const char* start = cache.line(group.batch, group.key_head, first).data;
  const int64_t bytes = size_of(cache.element);
  for (int64_t key = 0; key < count; ++key) {
    for (int64_t i = 0; i < cache.width() * bytes; i += 64)
      __builtin_prefetch(start + key * cache.strides[2] * bytes + i, 0, 2);
  }
}

void attend_chunk(const HeadGroup& group, int64_t first, int64_t count, float* partials) {
  constexpr int64_t kStep = 16, kAhead = 3 * kStep;
  const Attention& attention = group.attention;
  const int64_t rows = attention.rows(), depth = round_up(attention.key.width(), kLanes);
  const int64_t width = round_up(attention.value.width(), kLanes);
  const int64_t stride = partial_floats(attention.value.width());
  float* queries = scratch.get<float>(rows * (depth + kChunkKeys) + kStep * max(depth, width));
  float* scores = queries + rows * depth;
  float* spare = scores + rows * kChunkKeys;
  // Positions from `count` on stand for the values, which are read after the keys.
  // Inlined, as GCC drops calls of a function that only prefetches.
  const auto fetch = [&](int64_t begin, int64_t end) RKNN_INLINE_LAMBDA {
    prefetch(group, attention.key, first + min(begin, count), min(end, count) - begin);
    begin = max(begin, count);
    prefetch(group, attention.value, first + min(begin - count, count),
             min(end, 2 * count) - begin);
  };

  fetch(0, kAhead);
  for (int64_t row = 0; row < rows; ++row) {
    const Line query = group.line(attention.query, row);
    for (int64_t i = 0; i < depth; i += kLanes)
      store(queries + row * depth + i, read(query, i, attention.key.width()) * attention.scale);
  }
  for (int64_t key = 0; key < count; key += kStep) {
    const int64_t step = min(kStep, count - key);
    fetch(key + kAhead, key + kAhead + step);
    const Floats keys = floats_of(group, attention.key, first + key, step, spare);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < step; i += kLanes) {
        const Floats some{keys.data + i * keys.row_stride, keys.row_stride};
        store(scores + row * kChunkKeys + key + i,
              scores_of(queries + row * depth, depth, some, step - i));
      }
    }
  }
  for (int64_t row = 0; row < rows; ++row)
    soften(group, row, first, count, scores + row * kChunkKeys, partials + (row + 1) * stride - 2);

  F32 ones[kBlockVectors];
  for (F32& lanes : ones) lanes = splat(1.0f);
  for (int64_t key = 0; key < count; key += kStep) {
    const int64_t step = min(kStep, count - key);
    fetch(count + key + kAhead, count + key + kAhead + step);
    const Floats values = floats_of(group, attention.value, first + key, step, spare);
    for (int64_t i = 0; i < width; i += kBlockVectors * kLanes) {
      with_vectors(min<int64_t>((width - i) / kLanes, kBlockVectors), [&](auto vectors) {
        TileProduct<vectors>{scores + key, kChunkKeys,      1,
                             step,         values.data + i, values.row_stride,
                             partials + i, stride,          key ? ones : nullptr}
            .run(rows);
      });
    }
  }
}

void merge_chunks(const HeadGroup& group, const float* partials, int64_t chunks) {
  const Attention& attention = group.attention;
  const int64_t width = attention.value.width(), stride = partial_floats(width);
  float* weights = scratch.get<float>(chunks);
  for (int64_t row = 0; row < attention.rows(); ++row) {
    const auto partial = [&](int64_t chunk) {
      return partials + (chunk * attention.rows() + row) * stride;
    };
    float top = kHidden, total = 0;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) top = max(top, partial(chunk)[stride - 2]);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      weights[chunk] = exp(partial(chunk)[stride - 2] - reference_of(splat(top)))[0];
      total += weights[chunk] * partial(chunk)[stride - 1];
    }
    const Line out = group.line(attention.out, row);
    const F32 inverse = inverse_of(splat(total));
    for (int64_t i = 0; i < width; i += kLanes) {
      F32 sum{};
      for (int64_t chunk = 0; chunk < chunks; ++chunk)
        sum += weights[chunk] * load<F32>(partial(chunk) + i);
      write(out, i, width, sum * inverse);
    }
  }
}

}  // namespace

template <Isa>
const AttentionKernels& AttentionKernels::of() {
  static constexpr AttentionKernels kKernels{kBlockVectors * kLanes, fused::attend_block,
                                             fused::attend_chunk, fused::merge_chunks};
  return kKernels;
}
template const AttentionKernels& AttentionKernels::of<kIsa>();

}  // namespace rknn::fused
