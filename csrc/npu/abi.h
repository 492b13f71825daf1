// Our own declarations of librknnrt's matmul interface, SDK 2.0 and newer, on 64-bit Linux.
#pragma once

#include <cstddef>
#include <cstdint>

namespace rknn::npu::abi {

using Handle = uint64_t;

constexpr int16_t kNativeLayout = 1;
constexpr int kQueryVersion = 5;
constexpr int kDomainCount = 16;

enum Sync : int32_t { kToDevice = 1, kFromDevice = 2 };

enum Status : int {
  kSuccess = 0,
  kFailure = -1,
  kTimeout = -2,
  kNoDevice = -3,
  kNoMemory = -4,
  kBadParameter = -5,
  kDriverMismatch = -10,
  kWrongPlatform = -13,
};

// The quantisation types stay 0, whose meaning no SDK has changed: with the others, boards have
// reported success and returned zeros.
struct Info {
  int32_t m = 0, k = 0, n = 0;
  int32_t type = 0;
  int16_t b_layout = kNativeLayout, b_quantization = 0;
  int16_t ac_layout = kNativeLayout, ac_quantization = 0;
  int32_t domain = 0;
  int16_t group_size = 0;
  int8_t reserved[34] = {};
};
static_assert(sizeof(Info) == 64 && offsetof(Info, type) == 12 && offsetof(Info, b_layout) == 16 &&
              offsetof(Info, ac_layout) == 20 && offsetof(Info, domain) == 24 &&
              offsetof(Info, group_size) == 28 && offsetof(Info, reserved) == 30);

struct Operand {
  char name[256];
  uint32_t rank;
  uint32_t dims[16];
  uint32_t bytes;
  int32_t type;
};
static_assert(sizeof(Operand) == 332 && offsetof(Operand, rank) == 256 &&
              offsetof(Operand, dims) == 260 && offsetof(Operand, bytes) == 324 &&
              offsetof(Operand, type) == 328);

struct Operands {
  Operand a, b, c;
};
static_assert(sizeof(Operands) == 996 && offsetof(Operands, b) == 332 &&
              offsetof(Operands, c) == 664);

struct Shape {
  int32_t m, k, n;
};
static_assert(sizeof(Shape) == 12 && offsetof(Shape, k) == 4 && offsetof(Shape, n) == 8);

struct Memory {
  void* address;
  uint64_t physical_address;
  int32_t descriptor;
  int32_t offset;
  uint32_t bytes;
  uint32_t flags;
  void* owner_data;
};
static_assert(sizeof(Memory) == 40 && offsetof(Memory, descriptor) == 16 &&
              offsetof(Memory, offset) == 20 && offsetof(Memory, bytes) == 24 &&
              offsetof(Memory, flags) == 28 && offsetof(Memory, owner_data) == 32);

struct Versions {
  char runtime[256];
  char driver[256];
};
static_assert(sizeof(Versions) == 512 && offsetof(Versions, driver) == 256);

struct Functions {
  int (*create)(Handle*, Info*, int count, Shape*, Operands*);
  int (*set_shape)(Handle, Shape*);
  int (*bind)(Handle, Memory*, Operand*);
  int (*set_core_mask)(Handle, int32_t);
  int (*run)(Handle);
  int (*destroy)(Handle);
  Memory* (*allocate)(Handle, uint32_t bytes);
  Memory* (*wrap)(Handle, int32_t descriptor, void* mapping, uint32_t bytes, int32_t offset);
  int (*free)(Handle, Memory*);
  int (*sync)(Handle, Memory*, Sync);
  int (*query)(Handle, int command, void* answer, uint32_t bytes);
};

}  // namespace rknn::npu::abi
