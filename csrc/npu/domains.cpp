#include "npu/domains.h"

#include <algorithm>

namespace rknn::npu {
namespace {

constexpr int64_t kMostWorkBytes = 192 << 20;
constexpr int64_t kMostViews = 8192;

}  // namespace

Domain::Domain(Runtime& runtime, int id)
    : id_(id), owner_(runtime, {id, Context::kAnyCore, &kInt8Type, kGroupK, kBlockN}) {}

std::shared_ptr<Buffer> Domain::take(Use use, int64_t bytes) {
  const int64_t size = work_buffer_bytes(bytes);
  for (const auto& buffer : pools_[use])
    if (buffer->bytes() == size && buffer.use_count() == 1) return buffer;
  auto buffer = std::make_shared<Buffer>(owner_, size);
  // Whoever cleared the pages may have left dirty lines.
  if (use == kOutput) owner_.sync(*buffer, abi::kToDevice);
  return pools_[use].emplace_back(std::move(buffer));
}

void Domains::set_first(int id) {
  first_ = recent_ = id;
  crowded_.reset();
}

std::shared_ptr<Domain> Domains::open(int id) {
  if (!domains_[id]) domains_[id] = std::make_shared<Domain>(runtime_, id);
  return domains_[id];
}

int Domains::ring_id() const {
  int id = recent_;
  while (crowded_[id]) id = (id + 1) % abi::kDomainCount;
  return id;
}

void Domains::move_ring() {
  crowded_.set(ring_id());
  if (crowded_.all()) crowded_.reset();
}

void Domains::trim() {
  for (auto& domain : domains_) {
    if (domain) domain->pools_ = {};
    if (domain.use_count() == 1) domain.reset();
  }
}

bool Domains::is_bloated() const {
  return std::ranges::any_of(domains_, [](const auto& domain) {
    if (!domain) return false;
    int64_t bytes = 0, views = 0;
    for (const auto& pool : domain->pools_) {
      for (const auto& buffer : pool) {
        bytes += buffer->bytes();
        views += buffer->view_count();
      }
    }
    return bytes > kMostWorkBytes || views > kMostViews;
  });
}

int64_t Domains::buffer_count() const {
  int64_t count = 0;
  for (const auto& domain : domains_)
    if (domain)
      count += domain->pools_[Domain::kInput].size() + domain->pools_[Domain::kOutput].size();
  return count;
}

std::vector<int> Domains::open_ids() const {
  std::vector<int> ids;
  for (const auto& domain : domains_)
    if (domain) ids.push_back(domain->id());
  return ids;
}

}  // namespace rknn::npu
