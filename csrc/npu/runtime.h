// librknnrt, its contexts and its memory, as objects that check every call and throw Fault.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <shared_mutex>
#include <string>
#include <utility>
#include <vector>

#include "npu/abi.h"
#include "npu/fault.h"
#include "npu/routes.h"

namespace rknn::npu {

class Runtime {
 public:
  // Loads the library, for good: it may have threads and exit handlers of its own.
  explicit Runtime(const std::string& name);

  const std::string& path() const { return path_; }

 private:
  friend class Context;
  friend class Buffer;

  abi::Functions call_;
  std::string path_;
  // Only runs on different contexts are known to be safe together. They share this lock, and
  // creating, destroying and allocating take it alone.
  std::shared_mutex lifecycle_;
};

class Buffer;

// One thread at a time may use a context.
class Context {
 public:
  static constexpr int kAnyCore = -1;

  struct Spec {
    int domain;
    int core;
    const Type* type;
    int64_t k, n;

    auto operator<=>(const Spec&) const = default;
  };

  Context(Runtime& runtime, const Spec& spec);
  Context(const Context&) = delete;
  ~Context();

  // As the runtime reports it, with no segment length.
  Layout layout() const;

  // `rows` is one of kRowCounts. A null `b` keeps the one that is bound. A and B must be synced.
  void bind(int64_t rows, abi::Memory* a, abi::Memory* b, abi::Memory* c);
  void run();

  // `buffer` may come from any context of the same domain.
  void sync(const Buffer& buffer, abi::Sync direction);

  // Empty strings if the runtime will not say.
  abi::Versions versions();

 private:
  friend class Buffer;

  void check_operands() const;

  Runtime& runtime_;
  Spec spec_;
  abi::Handle handle_ = 0;
  std::vector<abi::Operands> operands_;  // for each of kRowCounts
  int64_t rows_ = 0;
  const abi::Memory* c_ = nullptr;
};

// One cacheable allocation, and one descriptor. It must die before its owner. Whether a sync heeds
// a view's offset is unknown, so only whole buffers are synced, and views are only bound.
class Buffer {
 public:
  Buffer(Context& owner, int64_t bytes);
  Buffer(const Buffer&) = delete;
  ~Buffer();

  uint8_t* data() const { return data_; }
  int64_t bytes() const { return bytes_; }
  int descriptor() const { return descriptor_; }
  abi::Memory* whole() const { return memory_; }

  // Kept until it is dropped, so that a steady state makes none.
  abi::Memory* view(int64_t offset, int64_t bytes);
  void drop_views(int64_t begin, int64_t end);
  int64_t view_count() const { return views_.size(); }

 private:
  Context& owner_;
  abi::Memory* memory_;
  uint8_t* data_;
  int64_t bytes_;
  int descriptor_;
  std::map<std::pair<int64_t, int64_t>, abi::Memory*> views_;
};

}  // namespace rknn::npu
