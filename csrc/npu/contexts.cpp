#include "npu/contexts.h"

#include <algorithm>
#include <ranges>
#include <tuple>

#include "npu/system.h"

namespace rknn::npu {

Contexts::Lease Contexts::lease(const Context::Spec& spec, const Layout& layout,
                                const uint8_t* resident) {
  const auto use = [&](Entry& entry) {
    const bool must_bind_b = !resident || entry.resident != resident;
    entry.resident = resident;
    entry.last_use = ++clock_;
    return Lease{entry.context, must_bind_b};
  };
  const auto pool = pools_.find(spec);
  if (pool != pools_.end()) {
    auto bound = pool->second |
                 std::views::filter([&](const Entry& entry) { return entry.resident == resident; });
    const auto oldest = std::ranges::min_element(bound, {}, &Entry::last_use);
    // The ring gets a second context, to be bound while the first runs.
    if (oldest != bound.end() &&
        (resident || oldest->context.use_count() == 1 || std::ranges::distance(bound) > 1))
      return use(*oldest);
  }

  if (count_ >= limit_ || (count_ >= kLeast && !has_spare_descriptors())) {
    // Layers come round in a cycle, so the context used last is the one needed latest.
    if (pool != pools_.end())
      return use(*std::ranges::max_element(pool->second, {}, &Entry::last_use));
    evict_for_new_shape();
  } else if (!resident) {
    evict_for_ring();
  }

  auto context = std::make_shared<Context>(runtime_, spec);
  Layout reported = context->layout();
  reported.tiling.segment_k = layout.tiling.segment_k;
  if (reported != layout)
    throw Fault(std::string("librknnrt changes its layout with the shape for ") + spec.type->name,
                kUpdateRemedy);
  peak_ = std::max(peak_, ++count_);
  return use(pools_[spec].emplace_back(Entry{nullptr, 0, std::move(context)}));
}

template <class Predicate>
void Contexts::erase_if(Predicate predicate) {
  for (auto& [spec, pool] : pools_) count_ -= std::erase_if(pool, predicate);
  std::erase_if(pools_, [](const auto& pool) { return pool.second.empty(); });
}

void Contexts::evict_for_ring() {
  std::vector<uint64_t> uses;
  for (const auto& [spec, pool] : pools_)
    for (const Entry& entry : pool)
      if (!entry.resident) uses.push_back(entry.last_use);
  if (std::ssize(uses) < kMostForRing) return;
  const uint64_t oldest = std::ranges::min(uses);
  erase_if([&](const Entry& entry) { return entry.last_use == oldest; });
}

// A shape that keeps one context never needs another to be created, so the largest pool gives.
void Contexts::evict_for_new_shape() {
  const auto oldest_of = [](const auto& pool) {
    return std::ranges::min_element(pool.second, {}, &Entry::last_use)->last_use;
  };
  const uint64_t oldest = oldest_of(*std::ranges::min_element(pools_, {}, [&](const auto& pool) {
    return std::tuple(-std::ssize(pool.second), oldest_of(pool));
  }));
  erase_if([&](const Entry& entry) { return entry.last_use == oldest; });
}

void Contexts::forget(const uint8_t* begin, const uint8_t* end) {
  erase_if([&](const Entry& entry) { return entry.resident >= begin && entry.resident < end; });
}

void Contexts::clear() {
  pools_.clear();
  count_ = 0;
}

void Contexts::shrink() { peak_ = limit_ = std::max(2 * kLeast, peak_ * 3 / 4); }

}  // namespace rknn::npu
