// The NPU engine from many threads, for ThreadSanitizer: products by every route, weights that come
// and go, resets, and an exit in the midst of work. TORCH_RKNN_RUNTIME must name a librknnrt.
#include <cstdio>
#include <random>
#include <thread>
#include <vector>

#include "core/threads.h"
#include "cpu/driver.h"
#include "dispatch.h"
#include "npu/engine.h"

namespace rknn {
namespace {

// Random weights, in NPU memory if the engine wants them there.
class Layer {
 public:
  Layer(Encoding encoding, int k, int n, int seed) {
    Header header;
    header.encoding = encoding;
    header.flags = encoding == Encoding::kFloat16 ? Header::kFloatActivations : 0;
    header.k = k;
    header.n = n;
    header.tiling = packed_tiling(neutral_chip(), encoding);
    bytes_.resize(packed_bytes(header));
    ordinary_ = create_packed(header, bytes_.data());

    std::minstd_rand random(seed);
    const int64_t count = int64_t(k) * n;
    for (int64_t i = 0; i < ordinary_.weights.bytes_of(count); ++i) {
      // An fp16 weight is 1, 1.25, 1.5 or 1.75, so that every sum is exact.
      const int half_byte = i % 2 ? 0x3c + random() % 4 : 0;
      ordinary_.payload[i] = encoding == Encoding::kFloat16 ? half_byte : random();
    }
    for (int64_t i = 0; ordinary_.steps && i < count / kGroupK; ++i) {
      ordinary_.steps[i] = 1 + random() % kMaxStep;
    }
    placed_ = npu::place(ordinary_);
  }
  Layer(const Layer&) = delete;
  ~Layer() {
    if (placed_) npu::release(placed_);
  }

  void check(int m) const {
    const int64_t k = ordinary_.weights.k, n = ordinary_.weights.n;
    std::vector<float> input(m * k), expected(m * n), actual(m * n);
    std::minstd_rand random(m);
    for (float& value : input) value = int(random() % 17) - 8;
    const auto product = [&](const Packed& packed, std::vector<float>& output) {
      return linear_gemm(packed, m, {input.data(), DType::kFloat32, k},
                         {output.data(), DType::kFloat32, n});
    };
    const Gemm reference = product(ordinary_, expected);
    const Gemm gemm = product(placed_ ? open_packed(placed_, bytes_.size()) : ordinary_, actual);
    cpu::run({&reference, 1});
    run({&gemm, 1});
    RKNN_CHECK(actual == expected, "the engines differ at ", m, " x ", k, " x ", n);
  }

 private:
  std::vector<uint8_t> bytes_;
  Packed ordinary_;
  uint8_t* placed_;
};

void launch(int count, ThreadPool::Task task, const void* context) {
  std::vector<std::jthread> threads;
  for (int i = 1; i < count; ++i) threads.emplace_back(task, context);
  task(context);
}

void work(const Layer& shared, int thread) {
  for (int round = 0; round < 3; ++round) {
    for (Encoding encoding : {Encoding::kInt8, Encoding::kStepped4, Encoding::kFloat16}) {
      Layer(encoding, 64, 96 + 32 * thread, round).check(1 + 7 * round);
      shared.check(1 + thread + round);
    }
    if (thread == round) npu::reset();
    RKNN_CHECK(npu::report().cpu_calls == 0, "a product ran on the CPU");
  }
  // Each of these gives the pool work while the cores run: chunks, K segments, and the ring.
  if (thread == 0) Layer(Encoding::kInt8, 96, 256, 0).check(600);
  if (thread == 1) Layer(Encoding::kFloat16, 2048 + 32, 96, 0).check(20);
  if (thread == 2) Layer(Encoding::kStepped4, 1024, 2048, 0).check(2);
}

}  // namespace
}  // namespace rknn

int main() {
  using namespace rknn;
  set_thread_pool({[] { return 3; }, launch});
  npu::configure({.device = npu::Settings::kNpu});
  const Layer& shared = *new Layer(Encoding::kInt8, 128, 192, 0);
  {
    std::vector<std::jthread> threads;
    for (int i = 0; i < 4; ++i) threads.emplace_back(work, std::cref(shared), i);
  }
  const int64_t calls = npu::report().npu_calls;
  std::printf("%ld passed, 0 failed\n", calls);

  std::thread([&shared] {
    for (;;) shared.check(3);
  }).detach();
  while (npu::report().npu_calls < calls + 3) std::this_thread::yield();
}
