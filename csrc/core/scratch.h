// Memory that is kept between calls, so that a steady state allocates nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

namespace rknn {

class Scratch {
 public:
  // Aligned to a cache line. What an earlier call returned is no longer valid.
  template <class T>
  T* get(int64_t count) {
    const size_t bytes = count * sizeof(T);
    if (bytes > capacity_ || !data_) {
      data_.reset();
      data_.reset(::operator new(bytes, kAlignment));
      capacity_ = bytes;
    }
    return static_cast<T*>(data_.get());
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(void* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<void, Free> data_;
  size_t capacity_ = 0;
};

}  // namespace rknn
