// Resident weights: slices of a few large allocations, which fill one domain after another.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>

#include "npu/contexts.h"
#include "npu/domains.h"

namespace rknn::npu {

struct Slab {
  Slab(std::shared_ptr<Domain> home, int64_t bytes)
      : domain(std::move(home)), buffer(domain->owner(), bytes) {}

  std::shared_ptr<Domain> domain;
  Buffer buffer;
  bool synced = false;
  bool shared_with_child = false;  // which may still read slices that we have freed
};

// One packed tensor.
struct Resident {
  Slab* slab;
  uint8_t* begin;
  uint8_t* payload;
  uint8_t* end;
  bool inspected = false;
  uint64_t fingerprint = 0;
  bool finite = true;
};

class Heap {
 public:
  Heap(Domains& domains, Contexts& contexts) : domains_(domains), contexts_(contexts) {}

  // Copies `source` in with `tiling`, and returns the start of the copy.
  uint8_t* place(const Packed& source, Tiling tiling);
  void release(const void* address);

  // The tensor that holds `address`, or null.
  Resident* find(const void* address);

  // Makes the payload visible to the NPU.
  void prepare(Resident& resident, Encoding encoding);

  void before_fork();
  // A child inherits the descriptors but not the mappings. Calls nothing in librknnrt.
  void remap_in_child();

  int64_t bytes() const { return resident_bytes_; }
  int64_t slab_count() const { return slabs_.size(); }

 private:
  uint8_t* find_gap(const Slab& slab, int64_t bytes) const;
  Slab& grow(int64_t bytes);
  Slab* grow_in(int domain, int64_t bytes);

  Domains& domains_;
  Contexts& contexts_;
  std::list<Slab> slabs_;                         // oldest first
  std::map<const uint8_t*, Resident> residents_;  // by `begin`
  int64_t resident_bytes_ = 0;
};

}  // namespace rknn::npu
