// IOMMU domains. A product's A, B and C must share one, so each has its own work buffers.
#pragma once

#include <array>
#include <bitset>
#include <memory>
#include <vector>

#include "npu/runtime.h"

namespace rknn::npu {

class Domain {
 public:
  // The CPU writes inputs, which are A and the ring. It must never write an output: a dirty cache
  // line would later land on top of a result.
  enum Use { kInput, kOutput };

  Domain(Runtime& runtime, int id);

  int id() const { return id_; }

  // Every buffer of the domain belongs to this context, which never runs.
  Context& owner() { return owner_; }

  // A work buffer, which is free again once the pointer is dropped.
  std::shared_ptr<Buffer> take(Use use, int64_t bytes);

 private:
  friend class Domains;

  int id_;
  Context owner_;
  std::array<std::vector<std::shared_ptr<Buffer>>, 2> pools_;
};

class Domains {
 public:
  explicit Domains(Runtime& runtime) : runtime_(runtime) {}

  int first() const { return first_; }
  void set_first(int id);

  // The domain stays open while the pointer is held, and otherwise until `trim`.
  std::shared_ptr<Domain> open(int id);

  // A switch of domains stalls the whole NPU, so the ring follows the last resident weights.
  void note_use(int id) { recent_ = id; }
  int ring_id() const;
  void move_ring();

  // Frees the work buffers, to which no context may still be bound, and the idle domains.
  void trim();

  // Whether the work buffers of some domain have outgrown what one model needs.
  bool is_bloated() const;

  int64_t buffer_count() const;
  std::vector<int> open_ids() const;

 private:
  Runtime& runtime_;
  std::array<std::shared_ptr<Domain>, abi::kDomainCount> domains_;
  std::bitset<abi::kDomainCount> crowded_;
  int first_ = 0;
  int recent_ = 0;
};

}  // namespace rknn::npu
