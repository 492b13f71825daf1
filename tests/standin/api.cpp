// The exported calls of one SDK generation: 16, 20 or 23, for 1.6, 2.0 and everything since 2.1.
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <deque>
#include <mutex>

#include "context.h"

namespace standin {
namespace {

using Handle = uint64_t;

// Only creation takes the mutex. The lists outlive the library's destructors.
std::mutex lists_mutex;
auto& contexts = *new std::deque<Context>;
auto& regions = *new std::deque<Region>;

Number forked, creating, finalized;

const struct Finalizer {
  ~Finalizer() { finalized.set(1); }
} finalizer;

// Fatal if another thread holds the same count.
class Alone {
 public:
  Alone(Number& count, const char* what) : count_(count) {
    [[maybe_unused]] static const int hook =
        pthread_atfork(nullptr, nullptr, [] { forked.set(1); });
    if (forked) fatal("a forked child called the runtime");
    if (finalized) fatal("a call came after the library's destructors");
    if (count.add() > 1) fatal(std::string("two threads ") + what + " at once");
  }
  Alone(const Alone&) = delete;
  ~Alone() { count_.add(-1); }

 private:
  Number& count_;
};

// A context, for the length of one call.
class Entered {
 public:
  explicit Entered(Handle handle)
      : context_(handle ? reinterpret_cast<Context*>(handle) : (fatal("a null context"), nullptr)),
        alone_(context_->callers, "used one context") {
    if (context_->destroyed) fatal("a context was used after it was destroyed");
  }
  Context* operator->() const { return context_; }
  Context* get() const { return context_; }

 private:
  Context* context_;
  Alone alone_;
};

Region& region_of(Mem* mem) {
  if (!mem || mem->owner != mem) fatal("the memory descriptor is not one of the runtime's");
  return *static_cast<Region*>(mem->owner);
}

Mem* add_region(Context* creator, Mem mem, Region* whole, std::unique_ptr<Buffer> buffer) {
  const std::lock_guard guard(lists_mutex);
  Region& region = regions.emplace_back();
  mem.owner = &region;
  region = {mem, mem, creator, whole ? whole : &region, std::move(buffer)};
  return &region.mem;
}

int create(Handle* handle, const Info& info, std::vector<Shape> shapes, bool dynamic,
           Attrs* attrs) {
  const Alone alone(creating, "created or destroyed contexts");
  if (settings().no_device) {
    std::fputs("E RKNN: failed to open rknpu module\n", stderr);
    return refuse(kFailed);
  }
  if (std::ranges::count(info.reserved, 0) != sizeof info.reserved ||
      (SDK < 21 && info.group_size)) {
    return violation("reserved bytes are not zero");
  }
  if (uint16_t(info.ac_layout) > kNative || uint16_t(info.b_layout) > (SDK < 21 ? 1 : 2)) {
    return violation("this SDK has no such layout");
  }
  if (uint32_t(info.domain) >= 16) return violation("there is no such domain");
  if (info.domain >= settings().domains) return refuse(kFailed);
  for (const Shape& shape : shapes) {
    if (shape.m <= 0) return violation("M is not positive");
    if (shape.k != shapes[0].k || shape.n != shapes[0].n) return violation("only M may vary");
  }
  const auto geometry = geometry_of(info, shapes[0].k, shapes[0].n);
  if (!geometry) return refuse(kBadParameter);
  if (info.type == 9) fatal("type 9 is broken");
  if (fails_now(settings().fail_create)) return kFailed;
  if (!has_spare_handle()) return refuse(kNoMemory);

  int fds[2];
  for (int& fd : fds) fd = open("/dev/null", O_RDONLY | O_CLOEXEC);
  if (fds[0] < 0 || fds[1] < 0) {
    for (int fd : fds) close(fd);
    return violation("the process ran out of descriptors");
  }
  for (const Shape& shape : shapes) {
    *attrs++ = geometry->describe(shape.m);
    if (!geometry->is_safe(shape.m)) counters.unsafe_shapes.add();
  }
  const DomainUse use(info.domain);
  const std::lock_guard guard(lists_mutex);
  *handle = Handle(&contexts.emplace_back(info, *geometry, std::move(shapes), dynamic, fds));
  return kOk;
}

Mem* allocate(Handle handle, uint64_t bytes, bool cacheable) {
  const Entered context(handle);
  if (bytes == 0 || bytes >= 1u << 31) {
    violation("an allocation is empty, or too large for a signed offset");
    return nullptr;
  }
  if (fails_now(settings().fail_allocate)) return nullptr;
  const DomainUse use(context->domain);
  auto buffer = Buffer::allocate(context->domain, bytes, cacheable);
  if (!buffer) {
    refuse(kNoMemory);
    return nullptr;
  }
  const Mem mem{buffer->cpu, 0, buffer->fd, 0, uint32_t(bytes), 1, nullptr};
  return add_region(context.get(), mem, nullptr, std::move(buffer));
}

Region* find_allocation(int fd, void* address) {
  const std::lock_guard guard(lists_mutex);
  for (Region& region : regions) {
    if (region.buffer && region.buffer->fd == fd && region.buffer->cpu == address) return &region;
  }
  return nullptr;
}

}  // namespace

STANDIN_EXPORT int rknn_matmul_create(Handle* handle, Info* info, Attrs* attrs) {
  return create(handle, *info, {info->shape}, false, attrs);
}

STANDIN_EXPORT int rknn_matmul_destroy(Handle handle) {
  const Alone alone(creating, "created or destroyed contexts");
  Entered(handle)->destroy();
  return kOk;
}

STANDIN_EXPORT int rknn_matmul_set_core_mask(Handle handle, int mask) {
  return Entered(handle)->set_core_mask(mask);
}

STANDIN_EXPORT int rknn_matmul_set_io_mem(Handle handle, Mem* mem, Attr* attr) {
  return Entered(handle)->bind(region_of(mem), *attr);
}

STANDIN_EXPORT int rknn_matmul_run(Handle handle) { return Entered(handle)->run(); }

STANDIN_EXPORT Mem* rknn_create_mem(Handle handle, uint32_t bytes) {
  return allocate(handle, bytes, true);
}

STANDIN_EXPORT Mem* rknn_create_mem_from_fd(Handle handle, int32_t fd, void* address,
                                            uint32_t bytes, int32_t offset) {
  const Entered context(handle);
  Region* whole = find_allocation(fd, address);
  if (!whole) {
    violation("an import needs a live descriptor and the start of its mapping");
  } else if (offset < 0 || int64_t(offset) + bytes > whole->memory().bytes) {
    violation("an import lies outside its buffer");
  } else if (whole->memory().domain != context->domain) {
    violation("an import crosses domains");
  } else if (!fails_now(settings().fail_import)) {
    counters.imports.add();
    counters.live_imports.add();
    return add_region(context.get(), {address, 0, fd, offset, bytes, 2, nullptr}, whole, nullptr);
  }
  return nullptr;
}

STANDIN_EXPORT int rknn_destroy_mem(Handle handle, Mem* mem) {
  const Entered context(handle);
  Region& region = region_of(mem);
  region.memory();
  if (region.creator != context.get()) return violation("memory was destroyed by another context");
  const DomainUse use(context->domain);
  const std::lock_guard guard(lists_mutex);
  if (!region.buffer) counters.live_imports.add(-1);
  region.buffer.reset();
  region.destroyed = true;
  return kOk;
}

STANDIN_EXPORT int rknn_mem_sync(Handle handle, Mem* mem, int mode) {
  const Entered context(handle);
  const Region& region = region_of(mem);
  Buffer& memory = region.memory();
  if (mode < 1 || mode > 3) return violation("there is no such sync mode");
  if (!memory.cacheable) return violation("non-cacheable memory was synced");
  if (memory.domain != context->domain) return violation("a sync crosses domains");
  if (fails_now(settings().fail_sync)) return kFailed;
  const DomainUse use(context->domain);
  const Range range = region.first(mem->bytes);
  if (mode & 1 && settings().sync_flushes) memory.flush(range);
  if (mode == 2 && memory.has_unflushed_writes(range)) {
    return violation("a sync from the device met the CPU's writes");
  }
  if (mode & 2) memory.invalidate(range);
  spend_on_caches(range.bytes);
  counters.syncs.add();
  counters.syncs_during_runs.add(counters.running > 0);
  counters.synced_bytes.add(range.bytes);
  return kOk;
}

STANDIN_EXPORT int rknn_query(Handle handle, int command, Versions* out, uint32_t bytes) {
  const Entered context(handle);
  if (command != 5 || bytes != sizeof *out) return violation("only the versions can be queried");
  if (fails_now(settings().fail_query)) return kFailed;
  *out = {"", "0.9.8"};
  std::strcpy(out->runtime, SDK == 16   ? "1.6.0 (stand-in)"
                            : SDK == 20 ? "2.0.0b0 (stand-in)"
                                        : "2.3.2 (stand-in)");
  return kOk;
}

#if SDK >= 20

#if SDK == 20
#define CREATE_DYNAMIC rknn_matmul_create_dyn_shape
#else
#define CREATE_DYNAMIC rknn_matmul_create_dynamic_shape
#endif

STANDIN_EXPORT int CREATE_DYNAMIC(Handle* handle, Info* info, int count, Shape* shapes,
                                  Attrs* attrs) {
  if (count <= 0) return violation("no shape is listed");
  return create(handle, *info, {shapes, shapes + count}, true, attrs);
}

STANDIN_EXPORT int rknn_matmul_set_dynamic_shape(Handle handle, Shape* shape) {
  return Entered(handle)->set_shape(*shape);
}

STANDIN_EXPORT Mem* rknn_create_mem2(Handle handle, uint64_t bytes, uint64_t flags) {
  if (flags > 2) fatal("allocation flags that leak, or that not every SDK has");
  return allocate(handle, bytes, flags != 2);
}

// On boards these give zeros, lose exactness, or read past their input.
STANDIN_EXPORT int rknn_matmul_set_quant_params() { fatal("scales belong on the CPU"); }
STANDIN_EXPORT int rknn_matmul_get_quant_params() { fatal("scales belong on the CPU"); }
STANDIN_EXPORT int rknn_B_normal_layout_to_native_layout() { fatal("the converter is unreliable"); }

#endif

}  // namespace standin
