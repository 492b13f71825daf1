// Turns a checked problem into one Gemm for each matrix of the batch.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "binding/matrices.h"
#include "binding/packed_b.h"
#include "binding/problem.h"
#include "binding/values.h"
#include "dispatch.h"

namespace rknn::binding {
namespace {

constexpr int64_t kGemmsAtOnce = 1024;  // bounds the memory that describes a long batch

// The `out` form keeps the result contiguous, and is not subject to autocast.
void multiply_with_aten(const Tensor& a, const Tensor& b, bool trans_b, const Tensor& output) {
  using torch::stable::detail::from;
  const Tensor right = trans_b && b.dim() > 1 ? torch::stable::transpose(b, -1, -2) : b;
  std::array stack{from(a), from(right), from(output)};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("aten::matmul", "out", stack.data(), TORCH_ABI_VERSION));
  torch::stable::detail::to<Tensor>(stack[0]);  // releases the returned reference
}

// Scales and zero points as the epilogue takes them. Both engines see uint8 less 128, so with za
// and zb the zero points less the same, the wanted sum is
//   sum(a * b) - zb * sum(a) + (bias - za * (sum(b) - K * zb)),
// and the bracket is one offset for each column. int32 may wrap on the way, but not in the total.
class Parameters {
 public:
  Parameters(const Request& request, const Problem& problem) : k_(problem.k), n_(problem.n) {
    if (request.group_size) {
      read_groups(request);
      return;
    }
    const Range b_range = is_float(problem.a_dtype) ? Range{} : range_of(problem.b_dtype);
    scales_ = {request.scale, n_, request.scale_name()};
    zero_points_ = {request.b_zero_point, n_, "b_zero_point", b_range};
    epilogue.scales = scales_.data();
    epilogue.zero_points = zero_points_.data();
    if (problem.b_dtype == DType::kUInt8) {
      signed_zero_points_.assign(n_, -128);
      add(epilogue.zero_points, 1, signed_zero_points_.data());
      epilogue.zero_points = signed_zero_points_.data();
    }
    if (!request.is_affine) return;
    if (epilogue.zero_points &&
        !std::accumulate(epilogue.zero_points, epilogue.zero_points + n_, 0, std::bit_or{})) {
      epilogue.zero_points = nullptr;
    }
    a_zero_point_ =
        single_integer(request.a_zero_point, "a_zero_point", range_of(problem.a_dtype)) -
        (problem.a_dtype == DType::kUInt8 ? 128 : 0);
    read_output_stage(request, problem.out_dtype);
  }

  bool needs_column_sums() const { return a_zero_point_ != 0; }

  void add_offsets(const int32_t* column_sums, int32_t* offsets) const {
    add(bias_.data(), 1, offsets);
    add(column_sums, -a_zero_point_, offsets);
    add(epilogue.zero_points, a_zero_point_ * k_, offsets);
  }

  Epilogue epilogue;
  GroupScales groups;

 private:
  // For each column, if there are `terms`. It wraps.
  void add(const int32_t* terms, uint32_t factor, int32_t* totals) const {
    for (int64_t i = 0; terms && i < n_; ++i) totals[i] += factor * terms[i];
  }

  void read_groups(const Request& request) {
    if (k_ == 0) return;
    const auto by_group = [&](const OptionalTensor& tensor) -> OptionalTensor {
      if (!tensor || !request.trans_b) return tensor;
      return torch::stable::transpose(*tensor, 0, 1);
    };
    const int64_t count = request.scale->numel();
    scales_ = {by_group(request.scale), count, "b_scale"};
    zero_points_ = {by_group(request.b_zero_point), count, "b_zero_point"};
    groups = {scales_.data(), zero_points_.data(),
              std::min(*request.group_size, round_up(k_, kGroupK))};
  }

  void read_output_stage(const Request& request, DType out_dtype) {
    int nans = 0;
    for (int64_t i = 0; epilogue.scales && i < n_; ++i) nans |= std::isnan(epilogue.scales[i]);
    RKNN_CHECK(!nans || is_float(out_dtype), "the scale holds NaN, which no integer stands for");
    bias_ = {request.bias, n_, "bias"};
    multipliers_ = {request.multiplier, n_, "multiplier"};
    shifts_ = {request.shift, n_, "shift", {-31, 30}};
    if (request.multiplier && !request.shift) no_shifts_.resize(n_);
    epilogue.offsets = bias_.data();
    epilogue.multipliers = multipliers_.data();
    epilogue.shifts = no_shifts_.empty() ? shifts_.data() : no_shifts_.data();
    epilogue.out_zero_point =
        single_integer(request.out_zero_point, "out_zero_point", range_of(out_dtype));
    epilogue.high = request.out_max.value_or(epilogue.high);
    epilogue.low = request.out_min.value_or(epilogue.low);
    if (request.relu) {
      epilogue.low = std::clamp<double>(epilogue.out_zero_point, epilogue.low, epilogue.high);
    }
  }

  int64_t k_, n_, a_zero_point_ = 0;
  Values<float> scales_;
  Values<int32_t> zero_points_, bias_, multipliers_, shifts_;
  std::vector<int32_t> signed_zero_points_, no_shifts_;
};

// Each distinct matrix of b. It is packed first only if it is uint8, or its sums are needed.
class RightSide {
 public:
  RightSide(const Tensor& b, const Request& request, const Problem& problem,
            const Parameters& parameters)
      : matrices_(b, !request.trans_b && b.dim() > 1), problem_(problem) {
    if (problem.packed) {
      packed_ = {*problem.packed};
    } else if (problem.b_dtype == DType::kUInt8 || parameters.needs_column_sums()) {
      const Header header = header_for_b(problem.k, problem.n, problem.b_dtype, false);
      const int64_t bytes = packed_bytes(header);
      storage_ = empty(Shape{matrices_.count(), bytes}, DType::kInt8);
      auto* buffers = static_cast<uint8_t*>(storage_->data_ptr());
      packed_.resize(matrices_.count());
      matrices_.for_each(
          [&](int64_t i) { packed_[i] = pack_matrix(matrices_[i], header, buffers + i * bytes); });
    } else if (problem.b_is_int4) {
      matrices_.check_int4("b");
    }
    if (!parameters.needs_column_sums()) return;
    offsets_.resize(packed_.size() * problem.n);
    for (size_t i = 0; i < packed_.size(); ++i) {
      parameters.add_offsets(packed_[i].column_sums, &offsets_[i * problem.n]);
    }
  }

  Sizes batch() const { return matrices_.batch(); }

  void assign(int64_t index, Gemm& gemm) const {
    if (!offsets_.empty()) gemm.epilogue.offsets = &offsets_[index * problem_.n];
    if (!packed_.empty()) {
      gemm.weights = packed_[index].weights;
      return;
    }
    const Plain matrix = matrices_[index];
    gemm.weights = {.encoding = is_float(problem_.b_dtype) ? Encoding::kFloat16 : Encoding::kInt8,
                    .n = matrix.rows,
                    .k = matrix.columns,
                    .data = matrix.data,
                    .tiling = {},
                    .n_stride = matrix.row_stride,
                    .k_stride = matrix.column_stride};
  }

 private:
  Matrices matrices_;
  const Problem& problem_;
  OptionalTensor storage_;
  std::vector<Packed> packed_;
  std::vector<int32_t> offsets_;
};

// Which matrix of an operand with the batch `own` serves entry `index` of the broadcast batch.
int64_t source_index(int64_t index, Sizes batch, Sizes own) {
  int64_t source = 0, weight = 1;
  for (size_t back = 1; back <= own.size(); ++back) {
    const int64_t size = batch[batch.size() - back], own_size = own[own.size() - back];
    if (own_size != 1) source += index % size * weight;
    index /= size;
    weight *= own_size;
  }
  return source;
}

// An expanded batch dimension becomes one of size 1, which broadcasts to the same thing.
Tensor without_repeats(Tensor tensor) {
  for (int64_t dim = 0; dim < tensor.dim() - 2; ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) == 0)
      tensor = torch::stable::narrow(tensor, dim, 0, 1);
  }
  return tensor;
}

// How many consecutive matrices of `a` meet the same b, and so make one taller matrix.
int64_t stacked_matrices(Sizes batch, Sizes a_batch, Sizes b_batch) {
  int64_t count = 1;
  for (size_t back = 1; back <= a_batch.size(); ++back) {
    if (back <= b_batch.size() && b_batch[b_batch.size() - back] != 1) break;
    if (a_batch[a_batch.size() - back] != batch[batch.size() - back]) break;
    count *= batch[batch.size() - back];
  }
  return count;
}

}  // namespace

Tensor multiply(const Tensor& a, const Tensor& b, const Request& request, const Problem& problem) {
  Tensor output = empty(problem.out_sizes, problem.out_dtype);
  if (output.numel() == 0) return output;
  if (is_float(problem.a_dtype) && problem.a_dtype != DType::kFloat16) {
    multiply_with_aten(a, b, request.trans_b, output);
    return output;
  }
  if (problem.a_is_int4) Matrices(a).check_int4("a");
  const Parameters parameters(request, problem);
  const RightSide right(without_repeats(b), request, problem, parameters);

  // Group scales need float sums, and fp16 holds every int8 exactly.
  const bool widen = request.group_size && !is_float(problem.a_dtype);
  const DType dtype = widen ? DType::kFloat16 : problem.a_dtype;
  Tensor input = with_dense_rows(widen ? torch::stable::to(a, ScalarType::Half) : a, dtype);
  const int64_t stacked = stacked_matrices(problem.batch, Matrices(input).batch(), right.batch());
  if (stacked > 1) input = dense(input);
  const Matrices left(input);

  Gemm gemm;
  gemm.m = stacked * problem.m;
  gemm.input = {nullptr, dtype, stacked > 1 ? problem.k : left.first().row_stride};
  gemm.groups = parameters.groups;
  gemm.epilogue = parameters.epilogue;
  gemm.output = {nullptr, problem.out_dtype, problem.n};
  const int64_t matrix_size = problem.m * problem.n, count = output.numel() / matrix_size;
  auto* results = static_cast<uint8_t*>(output.data_ptr());
  std::vector<Gemm> gemms;
  gemms.reserve(std::min(count / stacked, kGemmsAtOnce));
  for (int64_t index = 0; index < count; index += stacked) {
    gemm.input.data = left[source_index(index, problem.batch, left.batch())].data;
    gemm.output.data = results + index * matrix_size * size_of(problem.out_dtype);
    right.assign(source_index(index, problem.batch, right.batch()), gemm);
    gemms.push_back(gemm);
    if (gemms.size() < kGemmsAtOnce && index + stacked < count) continue;
    run(gemms);
    gemms.clear();
  }
  return output;
}

}  // namespace rknn::binding
