// The structs of librknnrt 2.x on a 64-bit machine. Declared apart from the engine's on purpose: a
// mistake in either copy then fails a test.
#pragma once

#include <cstdint>

namespace standin {

enum Status { kOk = 0, kFailed = -1, kNoMemory = -4, kBadParameter = -5 };
enum Layout { kNormal, kNative, kTransposed };
enum Element { kF32 = 0, kF16 = 1, kI8 = 2, kI16 = 4, kI32 = 6, kI4 = 10 };
enum Role { kA, kB, kC };

struct Shape {
  int32_t m, k, n;
  bool operator==(const Shape&) const = default;
};

struct Info {
  Shape shape;
  int32_t type;
  int16_t b_layout, b_quant, ac_layout, ac_quant;
  int32_t domain;
  int16_t group_size;
  int8_t reserved[34];
};

struct Attr {
  char name[256];
  uint32_t rank, dims[16], bytes;
  int32_t element;
  bool operator==(const Attr&) const = default;
};

struct Attrs {
  Attr of[3];  // by Role
};

struct Mem {
  void* address;
  uint64_t physical;
  int32_t fd, offset;
  uint32_t bytes, origin;
  void* owner;
  bool operator==(const Mem&) const = default;
};

struct Versions {
  char runtime[256], driver[256];
};

static_assert(sizeof(Info) == 64 && sizeof(Attr) == 332 && sizeof(Attrs) == 996);
static_assert(sizeof(Mem) == 40);

}  // namespace standin

#define STANDIN_EXPORT extern "C" [[gnu::visibility("default")]]
