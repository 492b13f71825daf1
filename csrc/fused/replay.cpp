#include "fused/replay.h"

#include <vector>

#include "dispatch.h"
#include "fused/operators.h"

namespace rknn::fused {
namespace {

enum class Opcode { kMap, kNorm, kRotary, kCacheWrite, kAttention, kProduct };

// A product's mode is its Activation plus these.
constexpr int64_t kFollowsPrevious = 16, kJoinsNext = 32, kEndsInRelu = 64;

class Reader {
 public:
  Reader(std::span<const int64_t> program, const int64_t* table)
      : next_(program.begin()), end_(program.end()), table_(table) {}

  bool done() const { return next_ == end_; }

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
  std::span<const int64_t>::iterator next_, end_;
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

}  // namespace

void replay(std::span<const int64_t> program, const int64_t* table) {
  thread_local std::vector<Gemm> gemms;
  gemms.clear();
  Reader reader(program, table);
  const auto next = [&] { return reader.operand(); };  // braces evaluate these in order
  while (!reader.done()) {
    const auto opcode = Opcode(reader.word());
    const int64_t mode = reader.word();
    switch (opcode) {
      case Opcode::kMap:
        map(Function(mode), {next(), next(), next()});
        break;
      case Opcode::kNorm: {
        const std::array operands{next(), next(), next(), next()};
        normalize(Norm(mode), operands, reader.scalar());
        break;
      }
      case Opcode::kRotary:
        rotate({next(), next(), next(), next()});
        break;
      case Opcode::kCacheWrite: {
        const auto [cache, values, positions] = std::array{next(), next(), next()};
        write_cache(cache, values, positions);
        break;
      }
      case Opcode::kAttention:
        attend({next(), next(), next(), next(), next(), reader.scalar(), mode != 0});
        break;
      case Opcode::kProduct:
        gemms.push_back(read_product(reader, mode));
        if (mode & kJoinsNext) break;
        run(gemms);
        gemms.clear();
        break;
    }
  }
}

}  // namespace rknn::fused
