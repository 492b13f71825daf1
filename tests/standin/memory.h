// NPU memory, with a cache that never writes back or refreshes a line unless it is told to.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace standin {

// The whole NPU serves one IOMMU domain at a time. Hold this while using one.
class DomainUse {
 public:
  explicit DomainUse(int domain);
  DomainUse(const DomainUse&) = delete;
  ~DomainUse();

 private:
  int witnessed_ = -1;
};

struct Range {
  int64_t offset, bytes;
};

class Buffer {
 public:
  // Null when the domain is full or the process has no descriptor left.
  static std::unique_ptr<Buffer> allocate(int domain, int64_t bytes, bool cacheable);
  ~Buffer();

  // Sends the lines that the CPU has changed to the device.
  void flush(Range range);
  // Shows the CPU what the device holds.
  void invalidate(Range range);
  bool has_unflushed_writes(Range range) const;

  std::vector<uint8_t> device_read(Range range) const;
  void device_write(int64_t offset, std::span<const uint8_t> data);

  const int domain, fd;
  const int64_t bytes;
  const bool cacheable;
  uint8_t* const cpu;  // a shared mapping of `fd`, like a dma-buf's

 private:
  Buffer(int domain, int fd, int64_t bytes, bool cacheable);
  bool is_coherent() const;

  // Both are stored XOR the garbage, so that pages nobody uses cost nothing.
  uint8_t* const device_;
  uint8_t* const synced_;  // `cpu` as it was at the last flush or invalidation
};

bool has_spare_handle();

}  // namespace standin
