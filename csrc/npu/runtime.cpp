#include "npu/runtime.h"

#include <dlfcn.h>

#include <algorithm>
#include <mutex>

#include "npu/system.h"

namespace rknn::npu {
namespace {

constexpr const char* kInstallRemedy =
    "copy librknnrt.so 2.3.2 or newer from github.com/airockchip/rknn-toolkit2 to /usr/lib, or "
    "name it in TORCH_RKNN_RUNTIME";
constexpr const char* kRefusalRemedy =
    "install librknnrt 2.3.2 or newer (on RV1126B, 2.5 or newer)";
constexpr const char* kMemoryRemedy =
    "free memory, stop other programs that use the NPU, or use a 4-bit scheme";

std::string failure_of(const std::string& call, int status) {
  const char* meaning = status == abi::kTimeout        ? " (timed out)"
                        : status == abi::kNoDevice     ? " (device unavailable)"
                        : status == abi::kNoMemory     ? " (out of memory)"
                        : status == abi::kBadParameter ? " (refused)"
                        : status == abi::kDriverMismatch
                            ? " (the driver does not match the runtime)"
                        : status == abi::kWrongPlatform ? " (made for another chip)"
                                                        : "";
  return call + " failed with code " + std::to_string(status) + meaning;
}

void check(int status, const char* call) {
  if (status == abi::kSuccess) return;
  throw Fault(failure_of(call, status),
              std::string("look for RKNPU in dmesg, and ") + kUpdateRemedy);
}

Fault creation_fault(const Type& type, int status) {
  const bool exhausted = status == abi::kNoMemory || status == abi::kFailure;
  Fault fault(failure_of(std::string("creating an NPU context for ") + type.name, status),
              status == abi::kNoMemory       ? kMemoryRemedy
              : status == abi::kBadParameter ? kRefusalRemedy
                                             : kUpdateRemedy,
              exhausted ? Fault::kExhausted : Fault::kLasting);
  fault.suggests_no_device = status == abi::kFailure || status == abi::kNoDevice;
  return fault;
}

}  // namespace

Runtime::Runtime(const std::string& name) {
  void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw Fault(std::string("cannot load librknnrt: ") + dlerror(), kInstallRemedy);

  const auto find = [&]<class Function>(Function*& function, const char* symbol) {
    function = reinterpret_cast<Function*>(dlsym(library, symbol));
    return function != nullptr;
  };
  const auto require = [&](auto& function, const char* symbol) {
    if (!find(function, symbol))
      throw Fault(name + " is not a librknnrt with the matmul API: it lacks " + symbol,
                  kInstallRemedy);
  };
  require(call_.run, "rknn_matmul_run");
  // SDK 2.1 renamed this function, and those before 2.0 lack it.
  if (!find(call_.create, "rknn_matmul_create_dynamic_shape") &&
      !find(call_.create, "rknn_matmul_create_dyn_shape"))
    throw Fault(name + " is too old: expected SDK 2.0 or newer, got 1.6 or older", kInstallRemedy);
  require(call_.set_shape, "rknn_matmul_set_dynamic_shape");
  require(call_.bind, "rknn_matmul_set_io_mem");
  require(call_.set_core_mask, "rknn_matmul_set_core_mask");
  require(call_.destroy, "rknn_matmul_destroy");
  require(call_.allocate, "rknn_create_mem");
  require(call_.wrap, "rknn_create_mem_from_fd");
  require(call_.free, "rknn_destroy_mem");
  require(call_.sync, "rknn_mem_sync");
  require(call_.query, "rknn_query");

  Dl_info found;
  path_ = dladdr(reinterpret_cast<void*>(call_.run), &found) ? found.dli_fname : name;
}

Context::Context(Runtime& runtime, const Spec& spec)
    : runtime_(runtime), spec_(spec), operands_(kRowCounts.size()) {
  require_descriptors();
  const int32_t k = spec.k, n = spec.n;
  abi::Info info{.m = kMaxRows, .k = k, .n = n, .type = spec.type->id, .domain = spec.domain};
  std::array<abi::Shape, kRowCounts.size()> shapes;
  std::ranges::transform(kRowCounts, shapes.begin(),
                         [&](int32_t m) { return abi::Shape{m, k, n}; });

  const std::unique_lock alone(runtime.lifecycle_);
  const int status =
      runtime.call_.create(&handle_, &info, shapes.size(), shapes.data(), operands_.data());
  if (status != abi::kSuccess) throw creation_fault(*spec.type, status);
  try {
    check_operands();
    if (spec.core != kAnyCore)
      check(runtime.call_.set_core_mask(handle_, 1 << spec.core), "rknn_matmul_set_core_mask");
  } catch (...) {
    runtime.call_.destroy(handle_);
    throw;
  }
}

Context::~Context() {
  const std::unique_lock alone(runtime_.lifecycle_);
  runtime_.call_.destroy(handle_);
}

// Buffers are sized by our own arithmetic, so the runtime must not expect any padding beyond it.
void Context::check_operands() const {
  const int64_t b_bytes =
      Weights{.encoding = spec_.type->b, .tiling = {}}.bytes_of(spec_.k * spec_.n);
  const auto& [a, b, c] = operands_.back();
  bool expected = a.rank == 3 && b.rank == 4 && c.rank == 3 && c.dims[2] == 4;
  for (size_t i = 0; i < kRowCounts.size(); ++i) {
    expected &= operands_[i].a.bytes == spec_.type->a_bytes(kRowCounts[i] * spec_.k) &&
                operands_[i].b.bytes == b_bytes &&
                operands_[i].c.bytes == 4 * kRowCounts[i] * spec_.n;
  }
  if (!expected)
    throw Fault(
        std::string("librknnrt describes operands of an unknown layout for ") + spec_.type->name,
        kUpdateRemedy);
}

Layout Context::layout() const {
  const abi::Operands& last = operands_.back();
  return {int32_t(last.a.dims[2]), {int32_t(last.b.dims[2]), int32_t(last.b.dims[3]), 0}};
}

void Context::bind(int64_t rows, abi::Memory* a, abi::Memory* b, abi::Memory* c) {
  const std::shared_lock together(runtime_.lifecycle_);
  const abi::Functions& call = runtime_.call_;
  abi::Operands& operands = operands_[std::ranges::find(kRowCounts, rows) - kRowCounts.begin()];
  if (rows != rows_) {
    abi::Shape shape{int32_t(rows), int32_t(spec_.k), int32_t(spec_.n)};
    check(call.set_shape(handle_, &shape), "rknn_matmul_set_dynamic_shape");
    rows_ = rows;
    c_ = nullptr;
  }
  // Rockchip asks for a new binding whenever an input changes. C needs one only when it moves.
  if (b) check(call.bind(handle_, b, &operands.b), "rknn_matmul_set_io_mem");
  check(call.bind(handle_, a, &operands.a), "rknn_matmul_set_io_mem");
  if (c != c_) check(call.bind(handle_, c, &operands.c), "rknn_matmul_set_io_mem");
  c_ = c;
}

void Context::run() {
  const std::shared_lock together(runtime_.lifecycle_);
  check(runtime_.call_.run(handle_), "rknn_matmul_run");
}

void Context::sync(const Buffer& buffer, abi::Sync direction) {
  const std::shared_lock together(runtime_.lifecycle_);
  check(runtime_.call_.sync(handle_, buffer.whole(), direction), "rknn_mem_sync");
}

abi::Versions Context::versions() {
  abi::Versions versions{};
  if (runtime_.call_.query(handle_, abi::kQueryVersion, &versions, sizeof versions)) return {};
  versions.runtime[sizeof versions.runtime - 1] = versions.driver[sizeof versions.driver - 1] = 0;
  return versions;
}

Buffer::Buffer(Context& owner, int64_t bytes) : owner_(owner), bytes_(bytes) {
  require_descriptors();
  const std::unique_lock alone(owner.runtime_.lifecycle_);
  memory_ = owner.runtime_.call_.allocate(owner.handle_, bytes);
  if (!memory_) throw Fault("cannot allocate NPU memory", kMemoryRemedy, Fault::kExhausted);
  data_ = static_cast<uint8_t*>(memory_->address);
  descriptor_ = memory_->descriptor;
}

Buffer::~Buffer() {
  drop_views(0, bytes_);
  const std::unique_lock alone(owner_.runtime_.lifecycle_);
  owner_.runtime_.call_.free(owner_.handle_, memory_);
}

abi::Memory* Buffer::view(int64_t offset, int64_t bytes) {
  const auto found = views_.find({offset, bytes});
  if (found != views_.end()) return found->second;
  require_descriptors();  // whether a view takes one is unknown
  const std::unique_lock alone(owner_.runtime_.lifecycle_);
  abi::Memory* view = owner_.runtime_.call_.wrap(owner_.handle_, descriptor_, data_, bytes, offset);
  if (!view) throw Fault("cannot allocate a view of NPU memory", kMemoryRemedy, Fault::kExhausted);
  return views_[{offset, bytes}] = view;
}

void Buffer::drop_views(int64_t begin, int64_t end) {
  const std::unique_lock alone(owner_.runtime_.lifecycle_);
  const auto first = views_.lower_bound({begin, 0}), last = views_.lower_bound({end, 0});
  for (auto view = first; view != last; ++view)
    owner_.runtime_.call_.free(owner_.handle_, view->second);
  views_.erase(first, last);
}

}  // namespace rknn::npu
