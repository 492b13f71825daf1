#include "fused/replay.h"

#include <vector>

#include "core/threads.h"
#include "cpu/driver.h"
#include "dispatch.h"
#include "fused/operators.h"

namespace rknn::fused {
namespace {

enum class Opcode { kMap, kNorm, kRotary, kCacheWrite, kAttention, kProduct };

// A product's mode is its Activation plus these.
constexpr int64_t kFollowsPrevious = 16, kJoinsNext = 32, kEndsInRelu = 64;
constexpr int64_t kStreamingRows = 32;

class Reader {
 public:
  Reader(const int64_t* start, const int64_t* table) : next_(start), table_(table) {}

  const int64_t* position() const { return next_; }

  int64_t word() {
    const int64_t value = *next_++;
    return value < 0 ? table_[~value] : value;
  }

  Operand operand() {
    Operand result;
    result.rank = word();
    if (!result.rank) return result;
    result.element = Element(word());
    const int64_t base = word();
    result.data = reinterpret_cast<char*>((base ? base : intptr_t(table_)) + word());
    for (int d = 0; d < result.rank; ++d) {
      result.sizes[d] = word();
      result.strides[d] = word();
    }
    return result;
  }

  float scalar() {
    const Line source = operand().line();
    return source.element == Element::kInt64 ? source.at<int64_t>(0) : source.at<double>(0);
  }

 private:
  const int64_t* next_;
  const int64_t* table_;
};

template <class Void>
MatrixOf<Void> matrix_of(const Operand& operand) {
  return {operand.data, DType(operand.element), operand.rank ? operand.strides[0] : 0};
}

// {out, input, packed weight, bias, gate, residual}
Gemm read_product(Reader& reader, int64_t mode) {
  const Operand out = reader.operand(), input = reader.operand(), weight = reader.operand();
  const Packed packed = open_packed(weight.data, weight.width());
  RKNN_CHECK(packed.weights.n == out.width() && packed.weights.k == input.width(),
             "expected a weight packed as [", out.width(), ", ", input.width(), "], got [",
             packed.weights.n, ", ", packed.weights.k, "]");
  Gemm gemm = linear_gemm(packed, out.rows(), matrix_of<const void>(input), matrix_of<void>(out));
  gemm.epilogue.bias = matrix_of<const void>(reader.operand());
  gemm.epilogue.gate = matrix_of<const void>(reader.operand());
  gemm.epilogue.residual = matrix_of<const void>(reader.operand());
  gemm.epilogue.activation = Activation(mode % kFollowsPrevious);
  gemm.follows_previous = mode & kFollowsPrevious;
  if (mode & kEndsInRelu) gemm.epilogue.low = 0;
  return gemm;
}

// The products that run at once, from after the first one's opcode.
std::span<const Gemm> read_products(Reader& reader) {
  thread_local std::vector<Gemm> gemms;
  gemms.clear();
  while (true) {
    const int64_t mode = reader.word();
    gemms.push_back(read_product(reader, mode));
    if (!(mode & kJoinsNext)) return gemms;
    reader.word();
  }
}

class Replay {
 public:
  Replay(std::span<const int64_t> program, const int64_t* table)
      : end_(program.data() + program.size()), table_(table), start_(program.data()) {}

  // Whether the products have so few rows that reading their weights is the cost.
  bool streams() const {
    const int64_t* first = products_from(start_);
    if (first == end_) return false;
    Reader reader(first + 2, table_);
    return reader.operand().rows() <= kStreamingRows;
  }

  void run() {
    Reader reader(start_, table_);
    bool on_npu = false;  // then DRAM is not at rest while the workers are
    while (reader.position() != end_) {
      const auto opcode = Opcode(reader.word());
      if (opcode != Opcode::kProduct) {
        run_operator(opcode, reader);
        continue;
      }
      const std::span<const Gemm> gemms = read_products(reader);
      started_.store(on_npu ? end_ : reader.position(), std::memory_order_relaxed);
      on_npu = rknn::run(gemms);
    }
  }

  // DRAM would rest between two products, so a worker that waits reads ahead.
  void read_ahead(int worker, const IsNeeded& is_needed) const {
    const int64_t* next = products_from(started_.load(std::memory_order_relaxed));
    if (next == end_) return;
    Reader reader(next + 1, table_);
    cpu::prefetch(read_products(reader), worker, is_needed);
  }

 private:
  const int64_t* products_from(const int64_t* next) const {
    constexpr int kOperands[] = {3, 5, 4, 3, 6};  // of each opcode
    while (next != end_ && Opcode(*next) != Opcode::kProduct) {
      int operands = kOperands[*next];
      for (next += 2; operands--;) next += *next ? 4 + 2 * *next : 1;
    }
    return next;
  }

  static void run_operator(Opcode opcode, Reader& reader) {
    const auto next = [&] { return reader.operand(); };  // braces evaluate these in order
    const int64_t mode = reader.word();
    switch (opcode) {
      case Opcode::kMap:
        return map(Function(mode), {next(), next(), next()});
      case Opcode::kNorm: {
        const std::array operands{next(), next(), next(), next()};
        return normalize(Norm(mode), operands, reader.scalar());
      }
      case Opcode::kRotary:
        return rotate({next(), next(), next(), next()});
      case Opcode::kCacheWrite: {
        const auto [cache, values, positions] = std::array{next(), next(), next()};
        return write_cache(cache, values, positions);
      }
      default:
        return attend({next(), next(), next(), next(), next(), reader.scalar(), mode != 0});
    }
  }

  const int64_t *end_, *table_, *start_;
  alignas(64) std::atomic<const int64_t*> started_ = start_;  // the end of the latest products
};

}  // namespace

void replay(std::span<const int64_t> program, const int64_t* table) {
  Replay replay(program, table);
  if (!replay.streams()) return replay.run();
  run_as_team([&] { replay.run(); },
              [&](int worker, const IsNeeded& is_needed) { replay.read_ahead(worker, is_needed); });
}

}  // namespace rknn::fused
