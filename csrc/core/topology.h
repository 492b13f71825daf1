// Big and little cores. Weights stream at about half the speed once RK3588's A55s join its A76s.
#pragma once

#include <sched.h>

namespace rknn {

struct Cores {
  cpu_set_t big, little;  // where all cores are alike, they are all big
};

// The cores that this thread's affinity mask allows.
Cores allowed_cores();

// The most threads worth running: the allowed big cores if little ones are allowed too, 1 if only
// one core is, and otherwise INT_MAX. Sees a new affinity mask within a clock tick.
int useful_threads();

bool has_little_cores();
bool on_little_core();

// Moves this thread off a little core, if its mask allows a big one, and restores the mask after.
class OnBigCore {
 public:
  OnBigCore();
  OnBigCore(const OnBigCore&) = delete;
  ~OnBigCore();

 private:
  bool moved_ = false;
  cpu_set_t mask_;
};

}  // namespace rknn
