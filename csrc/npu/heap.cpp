#include "npu/heap.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "core/rows.h"
#include "npu/staging.h"

namespace rknn::npu {
namespace {

constexpr int64_t kPage = 4096;  // what B must be aligned to is unknown, so payloads start on one
constexpr int64_t kSmallestSlab = 2 << 20;
constexpr int64_t kLargestSlab = 256 << 20;
constexpr int64_t kWorkBytes = 192 << 20;  // kept free in a full domain for A, C and contexts
constexpr int64_t kDomainBytes = (int64_t{2} << 30) - kWorkBytes;  // boards fail beyond 2 GiB

// Enough to notice that a tensor was overwritten as a whole, at the cost of a few cache misses.
uint64_t fingerprint_of(const Resident& resident) {
  constexpr int kSamples = 8;
  const int64_t stride = (resident.end - resident.payload) / kSamples;
  uint64_t hash = 0;
  for (int i = 0; i < kSamples; ++i) {
    uint64_t word;
    std::memcpy(&word, resident.payload + i * stride, sizeof word);
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
  }
  return hash;
}

}  // namespace

uint8_t* Heap::place(const Packed& source, Tiling tiling) {
  const Weights& weights = source.weights;
  const int64_t bytes = packed_bytes(source.header);
  const int64_t payload_bytes = weights.bytes_of(weights.padded_n() * weights.padded_k());
  const int64_t lead = round_up(bytes - payload_bytes, kPage);
  const int64_t span = lead + round_up(payload_bytes, kPage);

  // Only the newest domain is searched, so that consecutive layers stay together.
  Slab* slab = nullptr;
  uint8_t* start = nullptr;
  for (Slab& candidate : slabs_) {
    if (start || candidate.domain != slabs_.back().domain || candidate.shared_with_child) continue;
    slab = &candidate;
    start = find_gap(candidate, span);
  }
  if (!start) {
    slab = &grow(span);
    start = slab->buffer.data();
  }

  uint8_t* end = start + lead + payload_bytes;
  retile(source, tiling, end - bytes);
  slab->synced = false;
  residents_[end - bytes] = {slab, end - bytes, start + lead, end};
  resident_bytes_ += bytes;
  return end - bytes;
}

uint8_t* Heap::find_gap(const Slab& slab, int64_t bytes) const {
  uint8_t* const base = slab.buffer.data();
  int64_t free_from = 0;
  for (auto next = residents_.lower_bound(base);
       next != residents_.end() && next->second.slab == &slab; ++next) {
    if (next->second.begin - base - free_from >= bytes) break;
    free_from = round_up(next->second.end - base, kPage);
  }
  return free_from + bytes <= slab.buffer.bytes() ? base + free_from : nullptr;
}

Slab& Heap::grow(int64_t bytes) {
  const int newest = slabs_.empty() ? domains_.first() : slabs_.back().domain->id();
  std::optional<Fault> refusal;
  for (int step = 0; step < abi::kDomainCount; ++step) {
    try {
      if (Slab* slab = grow_in((newest + step) % abi::kDomainCount, bytes)) return *slab;
    } catch (const Fault& fault) {
      if (!refusal) refusal = fault;
    }
  }
  throw refusal.value_or(Fault("cannot allocate a layer within one IOMMU domain",
                               "split the layer, or use a 4-bit scheme"));
}

// Null if our own weights have filled the domain.
Slab* Heap::grow_in(int id, int64_t bytes) {
  int64_t used = 0;
  for (const Slab& slab : slabs_) used += slab.domain->id() == id ? slab.buffer.bytes() : 0;
  if (used + bytes > kDomainBytes) return nullptr;

  // Growing by an eighth bounds both the unused tail and the number of descriptors.
  const int64_t wanted = std::clamp(resident_bytes_ / 8, kSmallestSlab, kLargestSlab);
  const auto domain = domains_.open(id);
  for (int64_t count = std::max<int64_t>(std::min(wanted, kDomainBytes - used) / bytes, 1);;
       count /= 2) {
    try {
      // Other processes share the domain, so only an allocation shows that work buffers will fit.
      const Buffer headroom(domain->owner(),
                            round_up(std::min(kWorkBytes, (used + count * bytes) / 2), kPage));
      return &slabs_.emplace_back(domain, count * bytes);
    } catch (const Fault&) {
      if (count == 1) throw;
    }
  }
}

void Heap::release(const void* address) {
  const Resident resident = *find(address);
  Buffer& buffer = resident.slab->buffer;
  contexts_.forget(resident.begin, resident.end);
  buffer.drop_views(resident.begin - buffer.data(), resident.end - buffer.data());
  residents_.erase(resident.begin);
  resident_bytes_ -= resident.end - resident.begin;
  const auto next = residents_.lower_bound(buffer.data());
  if (next == residents_.end() || next->second.slab != resident.slab)
    slabs_.remove_if([&](const Slab& slab) { return &slab == resident.slab; });
}

Resident* Heap::find(const void* address) {
  auto next = residents_.upper_bound(static_cast<const uint8_t*>(address));
  if (next == residents_.begin() || address >= (--next)->second.end) return nullptr;
  return &next->second;
}

void Heap::prepare(Resident& resident, Encoding encoding) {
  Slab& slab = *resident.slab;
  const uint64_t fingerprint = fingerprint_of(resident);
  if (resident.inspected && fingerprint != resident.fingerprint) {
    contexts_.forget(resident.begin, resident.end);
    resident.inspected = slab.synced = false;
  }
  if (!resident.inspected) {
    resident.finite =
        encoding != Encoding::kFloat16 ||
        active<Staging>().is_finite(resident.payload, resident.end - resident.payload);
    resident.fingerprint = fingerprint;
    resident.inspected = true;
  }
  if (!slab.synced) slab.domain->owner().sync(slab.buffer, abi::kToDevice);
  slab.synced = true;
}

void Heap::before_fork() {
  for (Slab& slab : slabs_) slab.shared_with_child = true;
}

void Heap::remap_in_child() {
  for (const Slab& slab : slabs_) {
    // A dma-buf can only be mapped shared, so a write here would change the parent's weights.
    if (mmap(slab.buffer.data(), slab.buffer.bytes(), PROT_READ, MAP_SHARED | MAP_FIXED,
             slab.buffer.descriptor(), 0) != MAP_FAILED)
      continue;
    constexpr char kMessage[] = "torch_rknn: a forked child cannot map the NPU's weights\n";
    [[maybe_unused]] const auto written = write(STDERR_FILENO, kMessage, sizeof kMessage - 1);
  }
}

}  // namespace rknn::npu
