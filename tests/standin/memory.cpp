#include "memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <mutex>

#include "controls.h"

namespace standin {
namespace {

constexpr uint8_t kGarbage = 0x7f;  // 127 as int8, and NaN as fp16
constexpr int64_t kLineBytes = 64;
constexpr int kDomains = 16;

Number used_bytes[kDomains];
Number active_domain = -1;

// A process that is using domain d holds a read lock on byte d of the witness file.
std::mutex witness_mutex;
int witnessed_uses[kDomains];

struct flock witness(int command, short type, int domain) {
  struct flock lock{type, SEEK_SET, domain, 1, 0};
  if (fcntl(settings().witness_fd, command, &lock) != 0) fatal("the witness file takes no locks");
  return lock;
}

uint8_t* map(int64_t bytes, int flags, int fd) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, fd, 0);
  if (address == MAP_FAILED) fatal("out of address space");
  madvise(address, bytes, MADV_DONTFORK);
  return static_cast<uint8_t*>(address);
}

void copy_toggling_garbage(const uint8_t* from, int64_t bytes, uint8_t* __restrict to) {
  for (int64_t i = 0; i < bytes; ++i) to[i] = from[i] ^ kGarbage;
}

bool differs(const uint8_t* plain, const uint8_t* toggled, int64_t bytes) {
  uint8_t changes = 0;
  for (int64_t i = 0; i < bytes; ++i) changes |= plain[i] ^ toggled[i] ^ kGarbage;
  return changes;
}

}  // namespace

DomainUse::DomainUse(int domain) {
  if (active_domain != domain) {
    if (active_domain >= 0) counters.domain_switches.add();
    active_domain.set(domain);
  }
  if (settings().witness_fd < 0) return;
  const std::lock_guard guard(witness_mutex);
  witnessed_ = domain;
  if (witnessed_uses[domain]++ == 0) witness(F_SETLK, F_RDLCK, domain);
  for (int other = 0; other < kDomains; ++other) {
    if (other != domain && witness(F_GETLK, F_WRLCK, other).l_type != F_UNLCK) {
      counters.collisions.add();
    }
  }
}

DomainUse::~DomainUse() {
  if (witnessed_ < 0) return;
  const std::lock_guard guard(witness_mutex);
  if (--witnessed_uses[witnessed_] == 0) witness(F_SETLK, F_UNLCK, witnessed_);
}

bool has_spare_handle() {
  return counters.live_allocations + counters.live_contexts < settings().handle_limit;
}

std::unique_ptr<Buffer> Buffer::allocate(int domain, int64_t bytes, bool cacheable) {
  if (used_bytes[domain] + bytes > settings().domain_bytes || !has_spare_handle()) return nullptr;
  const int fd = memfd_create("standin-dma-buf", MFD_CLOEXEC);
  if (fd < 0) return nullptr;
  if (ftruncate(fd, bytes) != 0) fatal("out of shared memory");
  return std::unique_ptr<Buffer>(new Buffer(domain, fd, bytes, cacheable));
}

Buffer::Buffer(int domain, int fd, int64_t bytes, bool cacheable)
    : domain(domain),
      fd(fd),
      bytes(bytes),
      cacheable(cacheable),
      cpu(map(bytes, MAP_SHARED, fd)),
      device_(map(bytes, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1)),
      synced_(map(bytes, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1)) {
  if (settings().free_above < 0) std::memset(cpu, kGarbage, bytes);
  used_bytes[domain].add(bytes);
  counters.allocations.add();
  counters.live_allocations.add();
  counters.live_bytes.add(bytes);
}

Buffer::~Buffer() {
  for (uint8_t* address : {cpu, device_, synced_}) munmap(address, bytes);
  close(fd);
  used_bytes[domain].add(-bytes);
  counters.live_allocations.add(-1);
  counters.live_bytes.add(-bytes);
}

bool Buffer::is_coherent() const { return !cacheable || settings().free_above >= 0; }

void Buffer::flush(Range range) {
  if (is_coherent()) return;
  const int64_t end = range.offset + range.bytes;
  for (int64_t at = range.offset; at < end; at += kLineBytes) {
    const int64_t length = std::min(kLineBytes, end - at);
    if (!differs(cpu + at, synced_ + at, length)) continue;
    copy_toggling_garbage(cpu + at, length, synced_ + at);
    std::memcpy(device_ + at, synced_ + at, length);
  }
}

void Buffer::invalidate(Range range) {
  if (is_coherent()) return;
  std::memcpy(synced_ + range.offset, device_ + range.offset, range.bytes);
  copy_toggling_garbage(device_ + range.offset, range.bytes, cpu + range.offset);
}

bool Buffer::has_unflushed_writes(Range range) const {
  return !is_coherent() && differs(cpu + range.offset, synced_ + range.offset, range.bytes);
}

std::vector<uint8_t> Buffer::device_read(Range range) const {
  if (is_coherent()) return {cpu + range.offset, cpu + range.offset + range.bytes};
  std::vector<uint8_t> data(range.bytes);
  copy_toggling_garbage(device_ + range.offset, range.bytes, data.data());
  return data;
}

void Buffer::device_write(int64_t offset, std::span<const uint8_t> data) {
  if (is_coherent()) return void(std::ranges::copy(data, cpu + offset));
  copy_toggling_garbage(data.data(), data.size(), device_ + offset);
}

}  // namespace standin
