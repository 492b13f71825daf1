#include "npu/staging.h"

#include "core/rows.h"
#include "core/scratch.h"
#include "core/simd.h"

namespace rknn::npu {
namespace {

bool is_finite(const void* halves, int64_t bytes) {
  U32 carries{};  // adding one to an exponent of all ones carries into the sign's place
  for (int64_t i = 0; i < bytes; i += kVectorBytes)
    carries |= (load<U32>(static_cast<const uint8_t*>(halves) + i) & 0x7c007c00) + 0x04000400;
  return reduce_max(carries & 0x80008000) == 0;
}

// Transposes a square of 16-byte lines. Strides count elements.
template <class T>
RKNN_INLINE void transpose_square(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  constexpr int kSide = 16 / sizeof(T);
  using Line = Vector<T, kSide>;
  Line lines[kSide], mixed[kSide];
  unroll<kSide>([&](auto i) RKNN_INLINE_LAMBDA { lines[i] = load<Line>(from + i * from_stride); });
  // Each round of interleaving moves one bit of the line's number into the lane's.
  unroll<sizeof(T) == 1 ? 4 : 3>([&](auto) RKNN_INLINE_LAMBDA {
    unroll<kSide>([&](auto i) RKNN_INLINE_LAMBDA {
      mixed[i] = zip<decltype(i)::value % 2>(lines[i / 2], lines[i / 2 + kSide / 2]);
    });
    unroll<kSide>([&](auto i) RKNN_INLINE_LAMBDA { lines[i] = mixed[i]; });
  });
  unroll<kSide>([&](auto i) RKNN_INLINE_LAMBDA { store(to + i * to_stride, lines[i]); });
}

// Reads 32 channels of a plain matrix into rows of padded K, with zeros beyond its edges.
template <class T>
void read_plain(const Weights& source, int64_t first, T* rows) {
  constexpr int kSide = 16 / sizeof(T);
  const T* from = reinterpret_cast<const T*>(source.data) + first * source.n_stride;
  const int64_t k = source.k, stride = source.padded_k();
  const int64_t count = min<int64_t>(kBlockN, source.n - first);
  const int64_t square_k = source.k_stride != 1 && count == kBlockN ? k / kSide * kSide : 0;
  for (int64_t depth = 0; depth < square_k; depth += kSide) {
    for (int row = 0; row < kBlockN; row += kSide)
      transpose_square(from + depth * source.k_stride + row, source.k_stride,
                       rows + row * stride + depth, stride);
  }
  for (int64_t row = 0; row < kBlockN; ++row) {
    T* to = rows + row * stride;
    const int64_t filled = row < count ? k : 0;
    if (source.k_stride == 1 && filled) {
      std::memcpy(to, from + row * source.n_stride, k * sizeof(T));
    } else {
      for (int64_t depth = square_k; depth < filled; ++depth)
        to[depth] = from[depth * source.k_stride + row];
    }
    std::memset(to + filled, 0, (stride - filled) * sizeof(T));
  }
}

// Channels [first, first + n) of stepped weights, as weights of their own.
Weights stepped_slice(Weights weights, int64_t first, int64_t n) {
  weights.steps += weights.step_offset(first, 0);
  weights.data += 16 * weights.step_offset(first, 0);
  weights.n = n;
  return weights;
}

// Reads 32 channels into rows of padded K: fp16 if the source is, else int8.
void read_block(const Weights& source, int64_t first, uint8_t* rows) {
  const int64_t k = source.padded_k();
  const bool halves = source.encoding == Encoding::kFloat16;
  if (!source.is_packed())
    return halves ? read_plain(source, first, reinterpret_cast<int16_t*>(rows))
                  : read_plain(source, first, reinterpret_cast<int8_t*>(rows));
  if (source.encoding == Encoding::kStepped4) {
    thread_local Scratch expanded;
    const Weights block{.n = kBlockN,
                        .k = source.k,
                        .data = expanded.get<uint8_t>(kBlockN * k),
                        .tiling = packed_tiling(neutral_chip(), Encoding::kInt8)};
    expand_stepped(stepped_slice(source, first, kBlockN), 0, kBlockN, block);
    return read_block(block, 0, rows);
  }
  for (int row = 0; row < kBlockN; ++row)
    read_channel(source, first + row, rows + row * (k << halves), nullptr);
}

bool stage(const Weights& source, int64_t first, const Weights& target, int64_t begin,
           int64_t end) {
  if (source.encoding == Encoding::kStepped4 && target.encoding == Encoding::kInt8) {
    expand_stepped(stepped_slice(source, first, target.n), begin, end, target);
    return true;
  }
  const int64_t k = source.padded_k();
  const bool halves = source.encoding == Encoding::kFloat16;
  Packed writable;
  writable.weights = target;
  writable.payload = const_cast<uint8_t*>(target.data);
  bool finite = true;

  // A range of whole tiles is contiguous within each segment. int4 tiles are wider than a block.
  if (source.encoding == target.encoding && source.tiling == target.tiling &&
      target.tiling.n <= kBlockN) {
    for (int64_t depth = 0; depth < k; depth += target.tiling.segment_k) {
      const uint8_t* from = source.data + source.native_offset_bytes(first + begin, depth);
      const int64_t bytes =
          source.bytes_of((end - begin) * min<int64_t>(target.tiling.segment_k, k - depth));
      std::memcpy(writable.payload + target.native_offset_bytes(begin, depth), from, bytes);
      finite &= !halves || is_finite(from, bytes);
    }
    return finite;
  }

  thread_local Scratch block_scratch, row_scratch;
  uint8_t* rows = block_scratch.get<uint8_t>(kBlockN * k << halves);
  Half* widened = row_scratch.get<Half>(k);
  for (int64_t block = begin; block < end; block += kBlockN) {
    read_block(source, first + block, rows);
    finite &= !halves || is_finite(rows, 2 * kBlockN * k);
    for (int row = 0; row < kBlockN; ++row) {
      const void* values = rows + row * (k << halves);
      if (target.encoding == Encoding::kFloat16 && !halves) {
        for (int64_t i = 0; i < k; i += kLanes)
          store_floats(widened + i, load_floats(static_cast<const int8_t*>(values) + i));
        values = widened;
      }
      write_channel(writable, block + row, values, nullptr);
    }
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

}  // namespace

template <Isa>
const Staging& Staging::of() {
  static constexpr Staging kTable{npu::stage, npu::is_finite, npu::sum};
  return kTable;
}
template const Staging& Staging::of<kIsa>();

}  // namespace rknn::npu
