#include "npu/staging.h"

#include "core/rows.h"
#include "core/scratch.h"
#include "core/simd.h"
#include "core/tiles.h"

namespace rknn::npu {
namespace {

bool is_finite(const void* halves, int64_t bytes) {
  U32 carries{};  // adding one to an exponent of all ones carries into the sign's place
  for (int64_t i = 0; i < bytes; i += kVectorBytes)
    carries |= (load<U32>(static_cast<const uint8_t*>(halves) + i) & 0x7c007c00) + 0x04000400;
  return reduce_max(carries & 0x80008000) == 0;
}

// Channels [first, first + n) of stepped weights, as weights of their own.
Weights stepped_slice(Weights weights, int64_t first, int64_t n) {
  weights.steps += weights.step_offset(first, 0);
  weights.data += 16 * weights.step_offset(first, 0);
  weights.n = n;
  return weights;
}

// Calls visit(a segment's first k, where channels [begin, end) start in it, their bytes).
template <class Visit>
void for_each_segment(const Weights& weights, int64_t begin, int64_t end, Visit visit) {
  for (int64_t depth = 0; depth < weights.padded_k(); depth += weights.tiling.segment_k) {
    const int64_t k = min<int64_t>(weights.tiling.segment_k, weights.padded_k() - depth);
    visit(depth, const_cast<uint8_t*>(weights.data) + weights.native_offset_bytes(begin, depth),
          weights.bytes_of((end - begin) * k));
  }
}

void tile_plain(const Weights& source, int64_t first, const Weights& target, int64_t begin,
                int64_t end) {
  const int64_t channel = first + begin, size = source.bytes_of(1);
  for_each_segment(target, begin, end, [&](int64_t depth, uint8_t* to, int64_t bytes) {
    const int64_t n = end - begin, k = bytes / size / n;
    const int64_t corner = channel * source.n_stride + depth * source.k_stride;
    const Plain from{const_cast<uint8_t*>(source.data) + corner * size,
                     size,
                     min(n, source.n - channel),
                     min(k, source.k - depth),
                     source.n_stride,
                     source.k_stride};
    active<Tiler>().to_tiles(from, {to, n, k, target.tiling.n, target.tiling.k, 0, false}, {});
  });
}

void convert(const Weights& source, int64_t first, const Weights& target, int64_t begin,
             int64_t end) {
  const int64_t k = source.padded_k();
  const bool stepped = source.encoding == Encoding::kStepped4;
  const bool halves = source.encoding == Encoding::kFloat16;
  if (stepped && target.encoding == Encoding::kInt8)
    return expand_stepped(stepped_slice(source, first, target.n), begin, end, target);
  if (!source.is_packed() && source.encoding == target.encoding)
    return tile_plain(source, first, target, begin, end);
  // Whole tiles are contiguous within each segment. Those of int4 can be wider than the range.
  if (source.encoding == target.encoding && source.tiling == target.tiling &&
      target.tiling.n <= kBlockN) {
    return for_each_segment(target, begin, end, [&](int64_t depth, uint8_t* to, int64_t bytes) {
      std::memcpy(to, source.data + source.native_offset_bytes(first + begin, depth), bytes);
    });
  }

  // The rest go a channel at a time. Sources that are slow to read so first become int8 tiles.
  thread_local Scratch tile_scratch, row_scratch;
  const bool indirect = stepped || !source.is_packed();
  const Weights block{.n = kBlockN,
                      .k = source.k,
                      .data = indirect ? tile_scratch.get<uint8_t>(kBlockN * k) : nullptr,
                      .tiling = packed_tiling(neutral_chip(), Encoding::kInt8)};
  uint8_t* values = row_scratch.get<uint8_t>(4 * k);
  Half* widened = reinterpret_cast<Half*>(values + 2 * k);
  const bool widens = target.encoding == Encoding::kFloat16 && !halves;
  Packed writable;
  writable.weights = target;
  writable.payload = const_cast<uint8_t*>(target.data);
  for (int64_t channel = begin; channel < end; ++channel) {
    if (indirect && channel % kBlockN == 0) convert(source, first + channel, block, 0, kBlockN);
    read_channel(indirect ? block : source, indirect ? channel % kBlockN : first + channel, values,
                 nullptr);
    for (int64_t i = 0; widens && i < k; i += kLanes)
      store_floats(widened + i, load_floats(reinterpret_cast<const int8_t*>(values) + i));
    write_channel(writable, channel, widens ? static_cast<void*>(widened) : values, nullptr);
  }
}

bool stage(const Weights& source, int64_t first, const Weights& target, int64_t begin,
           int64_t end) {
  convert(source, first, target, begin, end);
  bool finite = true;
  if (source.encoding == Encoding::kFloat16) {
    for_each_segment(target, begin, end, [&](int64_t, const uint8_t* halves, int64_t bytes) {
      finite &= is_finite(halves, bytes);
    });
  }
  return finite;
}

Staging::Sum sum(const Cells& a, int64_t slot, const Weights& b, int64_t channel) {
  const int64_t k = b.padded_k(), value_bytes = size_of(a.dtype), cell_bytes = a.cell * value_bytes;
  thread_local Scratch scratch;
  uint8_t* row = scratch.get<uint8_t>(4 * k);
  uint8_t* column = row + 2 * k;
  read_channel(b, channel, column, nullptr);
  const uint8_t* cell = static_cast<const uint8_t*>(a.data) + slot * cell_bytes;
  for (int64_t at = 0; at < k * value_bytes; at += cell_bytes, cell += a.rows * cell_bytes)
    cell_bytes == 16 ? std::memcpy(row + at, cell, 16) : std::memcpy(row + at, cell, 8);

  const auto* int8_column = reinterpret_cast<const int8_t*>(column);
  if (a.dtype == DType::kInt8) {
    I32 total{};
    for (int64_t i = 0; i < k; i += kLanes)
      total += load_ints(reinterpret_cast<const int8_t*>(row) + i) * load_ints(int8_column + i);
    return {double(reduce_sum(total)), 0};
  }
  F32 total{}, magnitude{};
  for (int64_t i = 0; i < k; i += kLanes) {
    const F32 product =
        load_floats(reinterpret_cast<const Half*>(row) + i) *
        (b.encoding == Encoding::kFloat16 ? load_floats(reinterpret_cast<const Half*>(column) + i)
                                          : load_floats(int8_column + i));
    total += product;
    magnitude += max(product, -product);
  }
  return {reduce_sum(total), reduce_sum(magnitude)};
}

void add_parts(const Sums& sums, int64_t first, int64_t rows, int64_t columns, uint32_t* to) {
  const auto add = [&]<class V>(V total, int64_t at, uint32_t* into) RKNN_INLINE_LAMBDA {
    for (int part = 0; part < sums.part_count; ++part)
      total += load<V>(static_cast<const uint32_t*>(sums.parts[part]) + at);
    store(into, total);
  };
  for (int64_t cell = 0; cell < columns / 4; ++cell, to += 4 * rows) {
    const int64_t start = cell * sums.cell_stride + 4 * first;
    int64_t i = 0;
    for (; i + kLanes <= 4 * rows; i += kLanes) add(U32{}, start + i, to + i);
    for (; i < 4 * rows; i += 4) add(Vector<uint32_t, 4>{}, start + i, to + i);
  }
}

}  // namespace

template <Isa>
const Staging& Staging::of() {
  static constexpr Staging kTable{npu::stage, npu::is_finite, npu::sum, npu::add_parts};
  return kTable;
}
template const Staging& Staging::of<kIsa>();

}  // namespace rknn::npu
