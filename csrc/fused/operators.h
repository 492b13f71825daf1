// The operators that run between products. Each takes its output first, computes in fp32, and
// spreads over the workers when it is large. torch_rknn/compile/steps.py mirrors the enums.
#pragma once

#include <array>

#include "fused/operand.h"

namespace rknn::fused {

enum class Function : uint8_t {
  kCopy,
  kAdd,
  kSub,
  kMul,
  kIota,  // a + the column; it and those above also work on int64
  kDiv,
  kNeg,
  kSquare,
  kCube,
  kRsqrt,
  kRelu,
  kSigmoid,
  kTanh,
  kSin,
  kCos,
  kSilu,
  kGelu,
  kGeluTanh,
};

enum class Norm : uint8_t { kMean, kRms, kLayer };

// {out, a, b}, all of one shape. The output may be an input.
void map(Function function, std::array<Operand, 3> operands);

// {out, x, weight, bias}, along the last dimension. kMean writes one value a row.
void normalize(Norm norm, const std::array<Operand, 4>& operands, float epsilon);

// {out, x, cos, sin}: x * cos + (-second half of x, first half of x) * sin.
void rotate(std::array<Operand, 4> operands);

// cache[:, :, positions] = values, on four dimensions. A bad position throws before any write.
void write_cache(const Operand& cache, const Operand& values, const Operand& positions);

// Each operand is [batch, heads, length, width], and all but the mask are dense in their width.
// Keys and values may have fewer heads, each serving a group of consecutive query heads.
struct Attention {
  Operand out, query, key, value;
  Operand mask;  // optional, [batch, heads, queries, keys]: bool, or float to add
  float scale;
  bool causal;  // query i sees keys 0 to i

  int64_t group() const { return query.sizes[1] / key.sizes[1]; }
  // A key head's rows are its (query, head of the group) pairs, by query.
  int64_t rows() const { return query.sizes[2] * group(); }
};

// Reads only the keys and values from the first to the last that the mask shows.
void attend(const Attention& attention);

}  // namespace rknn::fused
