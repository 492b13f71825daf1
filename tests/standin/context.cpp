#include "context.h"

#include <unistd.h>

#include <algorithm>

#include "product.h"

namespace standin {
namespace {

Number runs_on[3];

void take_the_time_of_a_run(double operations, double b_bytes) {
  const double gops = settings().gops, gbps = settings().gbps;
  const double busy_ns = std::max(gops ? operations / gops : 0, gbps ? b_bytes / gbps : 0);
  spend(settings().run_us * 1000 + busy_ns);
}

}  // namespace

Buffer& Region::memory() const {
  if (destroyed || whole->destroyed) fatal("memory was used after it was destroyed");
  if (creator->destroyed || whole->creator->destroyed) fatal("memory outlived its context");
  if (mem != original) fatal("a memory descriptor was changed");
  return *whole->buffer;
}

Context::Context(const Info& info, const Geometry& geometry, std::vector<Shape> shapes,
                 bool dynamic, const int (&fds)[2])
    : domain(info.domain),
      geometry_(geometry),
      shapes_(std::move(shapes)),
      dynamic_(dynamic),
      runtime_scales_(info.b_quant || info.ac_quant),
      fds_{fds[0], fds[1]},
      m_(dynamic ? 0 : shapes_[0].m),
      attrs_(geometry.describe(m_)) {
  counters.contexts.add();
  counters.peak_contexts.raise_to(counters.live_contexts.add());
}

void Context::destroy() {
  for (int fd : fds_) close(fd);
  b_snapshot_ = std::vector<uint8_t>();
  destroyed = true;
  counters.live_contexts.add(-1);
}

int Context::set_core_mask(int mask) {
  const int core = mask == 0 || mask == 1 ? 0 : mask == 2 ? 1 : mask == 4 ? 2 : -1;
  const bool allowed = chip().cores > 1 && core >= 0 && core < chip().cores;
  core_ = allowed ? core : 0;
  return allowed ? kOk : refuse(kFailed);
}

int Context::set_shape(const Shape& shape) {
  if (!dynamic_) return violation("a static context was given a shape");
  if (!std::ranges::count(shapes_, shape)) return violation("the shape was not listed at creation");
  if (shape.m != m_) bound_[kA] = bound_[kC] = nullptr;
  m_ = shape.m;
  attrs_ = geometry_.describe(m_);
  return kOk;
}

int Context::bind(const Region& region, const Attr& attr) {
  Buffer& memory = region.memory();
  if (m_ == 0) return violation("memory was bound before a shape was selected");
  const int role = std::ranges::find(attrs_.of, attr) - attrs_.of;
  if (role > kC) return violation("the attributes are not those of the current shape");
  if (region.mem.bytes < attr.bytes) return violation(std::string(attr.name) + " is too small");
  if (memory.domain != domain) return violation(std::string(attr.name) + " is in another domain");
  if (region.mem.offset % 16) return violation(std::string(attr.name) + " starts inside a cell");
  if (role == kB && geometry_.type == 10 && geometry_.b_layout != kNative) {
    fatal("type 10 needs native B");
  }
  if (fails_now(settings().fail_bind)) {
    bound_[role] = nullptr;
    return kFailed;
  }

  const Range range = region.first(attr.bytes);
  const bool converted = role == kB && geometry_.b_layout != kNative;
  if (converted || (role != kC && settings().bind_flushes)) memory.flush(range);
  if (converted) b_snapshot_ = memory.device_read(range);
  if (role == kB) counters.bound_b_bytes.add(attr.bytes);
  if (role == kB && bound_[kB]) counters.rebound_b_bytes.add(attr.bytes);
  spend_on_caches(attr.bytes);
  bound_[role] = &region;
  return kOk;
}

int Context::run() {
  for (int role : {kA, kB, kC}) {
    if (!bound_[role])
      return violation(std::string(1, 'A' + role) + " is not bound for this shape");
    bound_[role]->memory();
  }
  if (geometry_.elements[kA] == kF16 && m_ >= 2048) fatal("fp16 with 2048 rows");
  if (m_ == 23 && geometry_.k == 8960 && geometry_.n == 512) fatal("the very slow shape");
  if (geometry_.elements[kA] == kF16 && geometry_.k > 4096 && m_ >= 128) {
    fatal("fp16 with many rows and K above 4096");
  }
  if (core_ >= settings().cores) return refuse(kFailed);
  if (fails_now(settings().fail_run)) return settings().run_error;  // and C keeps its old contents

  const DomainUse use(domain);
  const int64_t multiplies = m_ * geometry_.k * geometry_.n;
  if (runs_on[core_].add() > 1) violation("one core was given two runs at once");
  counters.peak_parallel_runs.raise_to(counters.running.add());
  take_the_time_of_a_run(2.0 * multiplies, attrs_.of[kB].bytes);
  const bool free = settings().free_above >= 0 && geometry_.k * geometry_.n > settings().free_above;
  const int status = free ? pretend() : compute();
  counters.running.add(-1);
  runs_on[core_].add(-1);

  counters.runs.add();
  (core_ == 0 ? counters.core0_runs : core_ == 1 ? counters.core1_runs : counters.core2_runs).add();
  counters.multiplies.add(multiplies);
  counters.types_run.set_bit(geometry_.type);
  counters.domains_run.set_bit(domain);
  return status;
}

int Context::pretend() {
  const Region& c = *bound_[kC];
  if (c.zeroed_bytes < attrs_.of[kC].bytes) {
    c.zeroed_bytes = attrs_.of[kC].bytes;
    std::fill_n(c.memory().cpu + c.mem.offset, c.zeroed_bytes, 0);
  }
  return kOk;
}

int Context::compute() {
  Buffer &a = bound_[kA]->memory(), &b = bound_[kB]->memory(), &c = bound_[kC]->memory();
  const auto range = [&](Role role) { return bound_[role]->first(attrs_.of[role].bytes); };
  const bool native_b = geometry_.b_layout == kNative;
  if (geometry_.ac_layout == kNormal) a.flush(range(kA));

  std::vector<uint8_t> result(range(kC).bytes);
  if (!runtime_scales_ && !settings().zero_types.has_bit(geometry_.type)) {
    multiply(geometry_, m_, core_, a.device_read(range(kA)).data(),
             native_b ? b.device_read(range(kB)).data() : b_snapshot_.data(), result.data());
  }

  // Checked last, to catch writes during the run too: a real cache evicts a line when it likes.
  if (a.has_unflushed_writes(range(kA))) return violation("A was not flushed");
  if (native_b && b.has_unflushed_writes(range(kB))) return violation("B was not flushed");
  if (c.has_unflushed_writes(range(kC))) return violation("the CPU wrote to C");
  bound_[kC]->zeroed_bytes = 0;
  c.device_write(range(kC).offset, result);
  if (geometry_.ac_layout == kNormal) c.invalidate(range(kC));
  return kOk;
}

}  // namespace standin
