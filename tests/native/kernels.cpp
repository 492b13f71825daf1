// Every kernel set against plain loops in int64 and double, without torch, so that it also runs
// under the sanitizers and on an emulated Armv8.0 core. Buffers have their exact size.
// The last line is a digest of the quantized results, which is the same on every CPU.
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "core/rows.h"
#include "core/stages.h"
#include "core/threads.h"
#include "cpu/driver.h"

namespace {
using namespace rknn;

std::mt19937 generator;
int draw(int low, int high) { return low + generator() % (high - low + 1); }

int threads = 1;
void launch(int count, ThreadPool::Task task, const void* context) {
  std::vector<std::jthread> others;
  for (int i = 1; i < count; ++i) others.emplace_back(task, context);
  task(context);
}

// For whole numbers of at most 11 bits.
Half half_of(int value) {
  if (value == 0) return Half{};
  const uint32_t bits = std::bit_cast<uint32_t>(float(value));
  return Half((bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - (112 << 10)));
}

enum class Fill { kRandom, kLowest, kHighest };
int value_of(Fill fill, int low, int high) {
  return fill == Fill::kRandom ? draw(low, high) : fill == Fill::kLowest ? low : high;
}

// Whole-numbered weights, and the same in one of the stored forms.
struct Stored {
  std::vector<int> values;  // [n, k]
  std::vector<uint8_t> bytes;
  Weights weights;
};

Stored packed(Encoding encoding, const Chip& chip, int n, int k, Fill fill) {
  const Header header{
      .encoding = encoding, .n = n, .k = k, .tiling = packed_tiling(chip, encoding)};
  Stored matrix{std::vector<int>(n * k), std::vector<uint8_t>(packed_bytes(header)), {}};
  const Packed target = create_packed(header, matrix.bytes.data());
  matrix.weights = target.weights;
  const int padded_k = target.weights.padded_k();
  const int top = encoding == Encoding::kInt4 || encoding == Encoding::kStepped4 ? 7 : 127;
  for (int channel = 0; channel < n; ++channel) {
    std::vector<int8_t> integers(padded_k), steps(padded_k / kGroupK, 1);
    std::vector<Half> halves(padded_k);
    if (encoding == Encoding::kStepped4) {
      for (int8_t& step : steps) step = value_of(fill, -kMaxStep, kMaxStep);
    }
    for (int i = 0; i < k; ++i) {
      halves[i] = half_of(integers[i] = value_of(fill, -top - 1, top));
      matrix.values[channel * k + i] = integers[i] * steps[i / kGroupK];
    }
    const bool is_half = encoding == Encoding::kFloat16;
    write_channel(target, channel, is_half ? static_cast<void*>(halves.data()) : integers.data(),
                  steps.data());
  }
  return matrix;
}

Stored plain(Encoding encoding, bool by_columns, int n, int k, Fill fill) {
  Stored matrix{std::vector<int>(n * k), {}, {}};
  Weights& weights = matrix.weights;
  weights.encoding = encoding, weights.n = n, weights.k = k;
  weights.n_stride = by_columns ? 1 : k, weights.k_stride = by_columns ? n : 1;
  matrix.bytes = std::vector<uint8_t>(weights.bytes_of(n * k));
  weights.data = matrix.bytes.data();
  for (int i = 0; i < n * k; ++i) {
    const int8_t value = matrix.values[i] = value_of(fill, -128, 127);
    const Half half = half_of(value);
    std::memcpy(
        &matrix.bytes[weights.bytes_of(i / k * weights.n_stride + i % k * weights.k_stride)],
        encoding == Encoding::kInt8 ? static_cast<const void*>(&value) : &half,
        weights.bytes_of(1));
  }
  return matrix;
}

template <class Out, class In>
std::vector<Out> multiply(Gemm gemm, const std::vector<In>& input) {
  std::vector<Out> output(gemm.m * gemm.weights.n);
  gemm.input = {input.data(), std::is_integral_v<In> ? DType::kInt8 : DType::kFloat32,
                gemm.weights.k};
  gemm.output = {output.data(), std::is_integral_v<Out> ? DType::kInt32 : DType::kFloat32,
                 gemm.weights.n};
  cpu::run({&gemm, 1});
  return output;
}

template <class Check>
void on_every_set(Check check) {
  for (Isa isa : supported_isas()) {
    select_isa(isa_name(isa));
    threads = draw(1, 3);
    check(isa_name(isa));
  }
}

// Float inputs are small whole numbers, so that their sums are exact too.
void check_sums(const Stored& b, int m, Fill fill, bool integer) {
  const Weights& weights = b.weights;
  const int n = weights.n, k = weights.k;
  const int top = !integer ? 7 : 127;
  // Only quantized rows meet stepped weights, and they stop at -127.
  const int bottom = weights.encoding == Encoding::kStepped4 ? -top : -top - 1;
  std::vector<int8_t> input(m * k);
  for (int8_t& value : input) value = value_of(fill, bottom, top);
  std::vector<int64_t> expected(m * n);
  for (int i = 0; i < m * n; ++i) {
    const int8_t* row = input.data() + i / n * k;
    const int* channel = b.values.data() + i % n * k;
    int64_t sum = 0;
    for (int j = 0; j < k; ++j) sum += row[j] * channel[j];
    expected[i] = sum;
  }
  Gemm gemm;
  gemm.m = m, gemm.weights = weights;
  on_every_set([&](const char* set) {
    const bool equal =
        integer
            ? std::ranges::equal(multiply<int32_t>(gemm, input), expected)
            : std::ranges::equal(
                  multiply<float>(gemm, std::vector<float>(input.begin(), input.end())), expected);
    RKNN_CHECK(equal, set, ": wrong ", integer ? "integer" : "float", " sums for ", m, " x ", k,
               " x ", n, ", encoding ", int(weights.encoding), ", tiles of ", weights.tiling.n,
               ", K stride ", weights.k_stride);
  });
}

void check_every_form(int m, int n, int k, Fill a, Fill b) {
  const Chip& chip = chips()[draw(0, chips().size() - 1)];
  const auto check = [&](const Stored& matrix) {
    if (matrix.weights.encoding != Encoding::kFloat16) check_sums(matrix, m, a, true);
    check_sums(matrix, m, a, false);
  };
  for (Encoding encoding :
       {Encoding::kInt8, Encoding::kFloat16, Encoding::kInt4, Encoding::kStepped4}) {
    check(packed(encoding, chip, n, k, b));
  }
  for (Encoding encoding : {Encoding::kInt8, Encoding::kFloat16}) {
    for (bool by_columns : {false, true}) check(plain(encoding, by_columns, n, k, b));
  }
}

void check_expansion(const Chip& chip, int n, int k) {
  const Stored source = packed(Encoding::kStepped4, chip, n, k, Fill::kRandom);
  on_every_set([&](const char* set) {
    const Stored target = packed(Encoding::kInt8, chip, n, k, Fill::kLowest);
    expand_stepped(source.weights, 0, source.weights.padded_n(), target.weights);
    for (int i = 0; i < n * k; ++i) {
      RKNN_CHECK(int8_t(target.weights.data[target.weights.native_offset_bytes(i / k, i % k)]) ==
                     source.values[i],
                 set, ": wrong expansion for ", chip.name);
    }
  });
}

// A Linear's whole pipeline: near the product in double, and the same bits everywhere.
uint64_t check_quantized(Encoding encoding, int m, int n, int k, int rotation, bool quantize) {
  const Stored b = packed(encoding, neutral_chip(), n, k, Fill::kRandom);
  const auto floats = [](int count) {
    std::vector<float> values(count);
    for (float& value : values) value = draw(-9999, 9999) / 7777.0f;
    return values;
  };
  const std::vector<float> input = floats(m * k), balance = floats(k), scales = floats(n),
                           bias = floats(n);
  Gemm gemm;
  gemm.m = m, gemm.weights = b.weights, gemm.prologue = {balance.data(), rotation, quantize};
  gemm.epilogue.scales = scales.data(), gemm.epilogue.bias.data = bias.data();
  std::vector<float> first;
  on_every_set([&](const char* set) {
    const std::vector<float> output = multiply<float>(gemm, input);
    if (first.empty()) first = output;
    RKNN_CHECK(output == first, set, " differs from the portable set at rotation ", rotation);
  });

  uint64_t digest = 0;
  for (int row = 0; row < m; ++row) {
    std::vector<double> rotated(k);
    double largest = 0;
    for (int i = 0; i < k; ++i) {
      for (int j = i / rotation * rotation, end = j + rotation; j < end; ++j) {
        const int sign = std::popcount(unsigned(i & j & (rotation - 1))) % 2 ? -1 : 1;
        rotated[i] += sign * double(input[row * k + j]) * balance[j];
      }
      largest = std::max(largest, std::abs(rotated[i]));
    }
    for (int column = 0; column < n; ++column) {
      double sum = 0, squares = 0;
      for (int i = 0; i < k; ++i) {
        const int weight = b.values[column * k + i];
        sum += rotated[i] * weight, squares += weight * weight;
      }
      const double noise = largest / (quantize ? 127 : 127 * 254) * std::sqrt(squares / 12) *
                           std::abs(scales[column]);
      const float result = first[row * n + column];
      RKNN_CHECK(std::abs(result - (sum * scales[column] + bias[column])) <= 5 * noise + 1e-6,
                 "more than rounding noise at rotation ", rotation);
      digest = digest * 1000003 + std::bit_cast<uint32_t>(result);
    }
  }
  return digest;
}

}  // namespace

int main() try {
  set_thread_pool({[] { return threads; }, launch});
  uint64_t digest = 0;
  for (int rotation = kGroupK; rotation <= kMaxRotation; rotation *= 2) {
    for (Encoding encoding : {Encoding::kInt8, Encoding::kStepped4}) {
      for (int m : {1, 33}) {
        for (bool quantize : {true, false}) {
          generator.seed(rotation + m);  // how much was drawn before depends on the number of sets
          digest = digest * 31 + check_quantized(encoding, m, 70, 3 * rotation, rotation, quantize);
        }
      }
    }
  }
  for (int m = 1; m <= 37; ++m)
    check_every_form(m, draw(1, 70), draw(1, 130), Fill::kRandom, Fill::kRandom);
  for (int edge : {1, 31, 32, 33, 63, 64, 65, 129}) {
    for (int m : {1, 31}) check_every_form(m, edge, edge, Fill::kRandom, Fill::kRandom);
  }
  for (int k : {2049, 4128, 8225}) {  // past each chip's K segment
    for (int m : {1, 7, 31}) check_every_form(m, 33, k, Fill::kRandom, Fill::kRandom);
  }
  for (Fill a : {Fill::kLowest, Fill::kHighest}) {
    for (Fill b : {Fill::kLowest, Fill::kHighest}) {
      for (int m : {1, 31}) check_every_form(m, 3, 9000, a, b);
    }
  }
  check_every_form(3, 1100, 160, Fill::kRandom, Fill::kRandom);
  check_every_form(540, 70, 40, Fill::kRandom, Fill::kRandom);
  check_every_form(40, 300, 96, Fill::kRandom, Fill::kRandom);
  for (const Chip& chip : chips()) check_expansion(chip, 70, 8300);

  for (Isa isa : supported_isas()) std::printf("%s ", isa_name(isa));
  std::printf("\n%016lx\n", digest);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
