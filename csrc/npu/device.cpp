#include "npu/device.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "npu/trials.h"

namespace rknn::npu {
namespace {

// Enough to halve the rows of a chunk down to one, and to try as many domains for the ring.
constexpr int kMostRetries = 18;

}  // namespace

Device::Device(const Chip& chip, const std::string& runtime) : chip_(chip), runtime_(runtime) {}

void Device::start(const Settings& settings) {
  const std::lock_guard exclusive(lock_);
  domains_.set_first(settings.first_domain);
  std::vector<int> working;
  std::vector<Fault> faults;
  try {
    const Layout layout = reported_layout(kInt8Type);
    // Cut-down parts have the same name and fewer cores, and only a run shows it.
    for (int core = 0; core < chip_.cores; ++core) {
      if (settings.cores && !(settings.cores >> core & 1)) continue;
      const int id = chip_.cores == 1 ? Context::kAnyCore : core;
      cores_ = std::make_unique<Cores>(std::vector{id});
      try {
        check_known_answer(kInt8Type, layout);
        working.push_back(id);
      } catch (const Fault& fault) {
        if (working.empty()) throw;
        faults.emplace_back("NPU core " + std::to_string(core) + " is left out: " + fault.cause,
                            "name the cores that this part has in TORCH_RKNN_CORES");
      }
    }
    trusted_[&kInt8Type] = layout;
  } catch (...) {
    stop();
    throw;
  }
  cores_ = std::make_unique<Cores>(working);
  lost_cores_ = faults;
}

void Device::stop() {
  const std::lock_guard exclusive(lock_);
  cores_.reset();
  trim();
  trusted_.clear();
  distrusted_.clear();
  lost_cores_.clear();
  heap_full_.reset();
  contexts_.lift_limit();
  max_rows_ = kMaxRows;
  ran_out_before_ = false;
}

void Device::trim() {
  contexts_.clear();
  domains_.trim();
}

Layout Device::reported_layout(const Type& type) {
  const Layout documented = documented_layout(chip_, type);
  Layout layout =
      Context(runtime_, {domains_.ring_id(), Context::kAnyCore, &type, 128, 128}).layout();
  layout.tiling.segment_k = documented.tiling.segment_k;
  if (layout == documented) return layout;
  // Rockchip's guide is unclear on whether the tile of a mixed type's B follows A or B.
  Layout following_a = documented;
  following_a.tiling.n = (type.integer ? chip_.int8 : chip_.float16).tile_n;
  if (layout == following_a) return layout;
  throw Fault(
      std::string("librknnrt does not lay out ") + type.name + " as an " + chip_.name + " does",
      "set TORCH_RKNN_CHIP to this board's chip");
}

void Device::check_known_answer(const Type& type, Layout layout) {
  layout.tiling.segment_k = KnownAnswer::kSegmentK;
  // The second trial changes the shape of the first one's contexts.
  for (const int64_t rows : {3, 5}) {
    const KnownAnswer trial(type, rows, core_count());
    const Product product{&trial.gemm(), {&type, layout, false}};
    Progress done;
    try {
      run({&product, 1}, done);
      if (!trial.is_right()) throw Fault("the NPU gave a wrong result", kUpdateRemedy);
    } catch (const Fault& fault) {
      trim();
      throw Fault(std::string(type.name) + " fails its known-answer check: " + fault.cause,
                  fault.remedy, fault.kind);
    }
  }
  trim();
}

const Layout& Device::trust(const Type& type) {
  if (const auto found = trusted_.find(&type); found != trusted_.end()) return found->second;
  if (const auto found = distrusted_.find(&type); found != distrusted_.end()) throw found->second;
  const std::lock_guard exclusive(lock_);
  try {
    const Layout layout = reported_layout(type);
    check_known_answer(type, layout);
    return trusted_[&type] = layout;
  } catch (const Fault& fault) {
    if (fault.kind == Fault::kLasting || type.is_mixed()) distrusted_.emplace(&type, fault);
    throw;
  }
}

Product Device::route(const Gemm& gemm) {
  const Weights& weights = gemm.weights;
  for (const Type& type : kTypes) {
    // A mixed type only saves time, so the next one stands in if it fails. The last is never mixed.
    if (!type.is_on(chip_) || !can_serve(type, gemm)) continue;
    if (type.is_mixed() && distrusted_.contains(&type)) continue;
    try {
      const Layout& layout = trust(type);
      // Digits on the int8 type cost less than giving the weights another tiling at each call.
      if (type.is_mixed() && gemm.takes_digits() && weights.encoding == type.b &&
          layout.tiling != packed_tiling(chip_, type.b))
        continue;
      Resident* resident = weights.encoding == type.b && weights.tiling == layout.tiling
                               ? heap_.find(weights.data)
                               : nullptr;
      if (resident && resident->payload != weights.data) resident = nullptr;
      return {&gemm, {&type, layout, resident != nullptr}, resident};
    } catch (const Fault& fault) {
      if (!type.is_mixed() || fault.kind == Fault::kBusy) throw;
    }
  }
  fail("no NPU type takes fp16 weights with int8 activations");
}

bool Device::run(std::span<const Product> products, Progress& done) {
  const std::lock_guard exclusive(lock_);
  const int64_t rows_before = max_rows_;
  for (int retries = 0;; ++retries) {
    try {
      const bool finished =
          Pipeline({domains_, contexts_, heap_, *cores_, max_rows_, random_}, products, done).run();
      if (domains_.is_bloated()) trim();
      return finished;
    } catch (const Fault& fault) {
      trim();
      if (fault.kind != Fault::kExhausted || retries == kMostRetries) {
        max_rows_ = rows_before;
        contexts_.lift_limit();
        throw;
      }
      // Freeing what is kept between calls is often enough. After that the limits tighten for good.
      if (retries == 0 && std::exchange(ran_out_before_, true)) contexts_.shrink();
      if (retries % 2 == 1) domains_.move_ring();
      if (retries % 2 == 0 && retries > 0) max_rows_ = std::max<int64_t>(max_rows_ / 2, 1);
    }
  }
}

uint8_t* Device::place(const Packed& packed) {
  Gemm gemm;
  gemm.weights = packed.weights;
  gemm.prologue.rotation = packed.header.rotation;
  gemm.prologue.quantize = packed.weights.encoding != Encoding::kFloat16 &&
                           !(packed.header.flags & Header::kFloatActivations);
  if (obstacle(gemm) || gemm.weights.n == 0 || gemm.weights.k == 0) return nullptr;
  const Route best = route(gemm).route;
  const Tiling tiling = packed_tiling(chip_, gemm.weights.encoding);
  if (best.type->b != gemm.weights.encoding || best.layout.tiling != tiling) return nullptr;

  const int64_t bytes = packed_bytes(packed.header);
  if (heap_full_ && bytes >= refused_bytes_) throw *heap_full_;
  const std::lock_guard exclusive(lock_);
  for (bool trimmed = false;; trimmed = true) {
    try {
      return heap_.place(packed, tiling);
    } catch (const Fault& fault) {
      trim();
      if (!trimmed) continue;
      refused_bytes_ = bytes;
      throw heap_full_.emplace(fault);
    }
  }
}

void Device::release(const void* address) {
  const std::lock_guard exclusive(lock_);
  heap_.release(address);
  heap_full_.reset();
  if (heap_.slab_count() == 0) trim();
}

abi::Versions Device::versions() {
  const std::lock_guard exclusive(lock_);
  return domains_.open(domains_.ring_id())->owner().versions();
}

}  // namespace rknn::npu
