// A matmul context, and the rules for using one.
#pragma once

#include <span>
#include <vector>

#include "controls.h"
#include "hardware.h"
#include "memory.h"

namespace standin {

class Context;

// What a Mem stands for: an allocation, or a slice of one. Never freed, so that a use after its
// destruction is noticed.
struct Region {
  Mem mem;       // the caller's
  Mem original;  // the caller may not change it
  Context* creator;
  Region* whole;                   // itself for an allocation
  std::unique_ptr<Buffer> buffer;  // of an allocation
  bool destroyed = false;
  mutable int64_t zeroed_bytes = 0;  // by free runs

  Range first(int64_t bytes) const { return {original.offset, bytes}; }
  // Fatal unless it is still safe to use.
  Buffer& memory() const;
};

// Never freed either.
class Context {
 public:
  Context(const Info& info, const Geometry& geometry, std::vector<Shape> shapes, bool dynamic,
          const int (&fds)[2]);
  void destroy();

  int set_core_mask(int mask);
  int set_shape(const Shape& shape);
  int bind(const Region& region, const Attr& attr);
  int run();

  const int domain;
  bool destroyed = false;
  Number callers;

 private:
  int compute();
  int pretend();

  const Geometry geometry_;
  const std::vector<Shape> shapes_;
  const bool dynamic_;
  const bool runtime_scales_;
  const int fds_[2];
  int m_;         // 0 until a dynamic context is given a shape
  Attrs attrs_;   // for `m_`
  int core_ = 0;  // an idle NPU gives core 0 to a context with no mask
  const Region* bound_[3] = {};
  std::vector<uint8_t> b_snapshot_;
};

}  // namespace standin
