// The contexts that are kept between calls: one for each slice of resident weights while
// descriptors last, and after that a pool for each shape, whose B is bound anew.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "npu/runtime.h"

namespace rknn::npu {

class Contexts {
 public:
  struct Lease {
    std::shared_ptr<Context> context;
    bool must_bind_b;
  };

  explicit Contexts(Runtime& runtime) : runtime_(runtime) {}

  // `resident` is the address of B, or null for the ring. Leases of a context must run in order.
  Lease lease(const Context::Spec& spec, const Layout& layout, const uint8_t* resident);

  // Destroys those whose B lies in the range.
  void forget(const uint8_t* begin, const uint8_t* end);
  void clear();

  // From now on, keeps a quarter fewer than there have been.
  void shrink();
  void lift_limit() { limit_ = kMost; }

  int64_t count() const { return count_; }

 private:
  static constexpr int64_t kMost = 4096;
  static constexpr int64_t kLeast = 8;
  static constexpr int64_t kMostForRing = 256;  // plain matmuls can bring new shapes without end

  struct Entry {
    const uint8_t* resident;
    uint64_t last_use;
    std::shared_ptr<Context> context;
  };

  template <class Predicate>
  void erase_if(Predicate predicate);
  void evict_for_ring();
  void evict_for_new_shape();

  Runtime& runtime_;
  std::map<Context::Spec, std::vector<Entry>> pools_;
  int64_t count_ = 0;
  int64_t peak_ = 0;
  int64_t limit_ = kMost;
  uint64_t clock_ = 0;
};

}  // namespace rknn::npu
