// What a test can set and read, and how the stand-in complains.
//
// All of it is relaxed atomics: a lock here would order the engine's threads, and hide their races
// from ThreadSanitizer.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

namespace standin {

class Number {
 public:
  Number(int64_t value = 0) : value_(value) {}
  operator int64_t() const { return value_.load(std::memory_order_relaxed); }
  void set(int64_t value) { value_.store(value, std::memory_order_relaxed); }
  int64_t add(int64_t step = 1) { return value_.fetch_add(step, std::memory_order_relaxed) + step; }
  bool has_bit(int bit) const { return *this >> bit & 1; }
  void set_bit(int bit) { value_.fetch_or(int64_t(1) << bit, std::memory_order_relaxed); }
  void raise_to(int64_t value) {
    for (int64_t seen = *this;
         seen < value && !value_.compare_exchange_weak(seen, value, std::memory_order_relaxed);) {
    }
  }

 private:
  std::atomic<int64_t> value_;
};

// clang-format off
#define STANDIN_SETTINGS(X)                                                                        \
  X(cores, 3)                 /* fewer than the chip's: a cut-down part, which fails at run */     \
  X(domains, 16)              /* 1 for a driver older than 0.9.6 */                                \
  X(domain_bytes, 1ll << 31)                                                                       \
  X(handle_limit, INT64_MAX)  /* live allocations and contexts together */                         \
  X(limit_n, 0)               /* enforce the documented N <= 4096 (8192 for int4) */               \
  X(mixed_tile_of_b, 0)       /* a mixed type's B tile follows B's element, not A's */             \
  X(bind_flushes, 1)          /* reports differ on which of these two calls is enough */           \
  X(sync_flushes, 1)                                                                               \
  X(free_above, -1)           /* >= 0: no cache, and a larger K * N gives zeros at no cost */      \
  X(run_us, 0)                /* a run sleeps this long, */                                        \
  X(gops, 0)                  /* plus the longer of its arithmetic at this rate */                 \
  X(gbps, 0)                  /* and of streaming B at this one */                                 \
  X(cache_gbps, 0)            /* a sync or a binding sleeps for its bytes at this rate */          \
  X(no_device, 0)                                                                                  \
  X(refused_types, 0)         /* bit t stands for matmul type t */                                 \
  X(zero_types, 0)            /* these report success and give zeros */                            \
  X(halved_types, 0)          /* these halve their positive weights */                             \
  X(f16_noise, 0)             /* cores disagree in the last bit of every 16th column */            \
  X(fail_create, 0)           /* n: the nth call from now fails, and so do the next ones, */       \
  X(fail_allocate, 0)                                                                              \
  X(fail_import, 0)                                                                                \
  X(fail_bind, 0)                                                                                  \
  X(fail_sync, 0)                                                                                  \
  X(fail_run, 0)                                                                                   \
  X(fail_query, 0)                                                                                 \
  X(failures, INT64_MAX)      /* until this many have failed */                                    \
  X(run_error, -1)            /* -2 is a timeout */

#define STANDIN_COUNTERS(X)                                                                        \
  X(contexts) X(live_contexts) X(peak_contexts)                                                    \
  X(allocations) X(live_allocations) X(live_bytes) X(imports) X(live_imports)                      \
  X(runs) X(core0_runs) X(core1_runs) X(core2_runs) X(peak_parallel_runs) X(multiplies)            \
  X(types_run) X(domains_run) /* bit sets */                                                       \
  X(domain_switches) X(syncs) X(synced_bytes) X(bound_b_bytes)                                     \
  X(running) X(syncs_during_runs)                                                                  \
  X(rebound_b_bytes)          /* bound to a context that had a B already */                        \
  X(unsafe_shapes)            /* accepted, but beyond what every report says is safe */            \
  X(injected)                 /* calls that failed on request */                                   \
  X(refusals)                 /* fair questions that the answer to is no */                        \
  X(violations)               /* mistakes of the caller */                                         \
  X(collisions)               /* uses of a domain while another process was using another */
// clang-format on

struct Settings {
#define X(name, initial) Number name;
  STANDIN_SETTINGS(X)
#undef X
  Number chip = 0;         // by name in the settings' text
  Number witness_fd = -1;  // `witness=PATH`: a file through which processes see their collisions
};

struct Counters {
#define X(name) Number name;
  STANDIN_COUNTERS(X)
#undef X
};

// First taken from RKNN_STANDIN, as in "chip=rk3576 fail_run=3".
Settings& settings();
extern Counters counters;

// Counts down one of the fail_ settings.
bool fails_now(Number& countdown);

// Makes the calling thread take this much longer, on average.
void spend(double nanoseconds);
void spend_on_caches(int64_t bytes);

// Each of these two returns the status for the caller.
int refuse(int status);
int violation(const std::string& what);

// For what crashes or corrupts a process on a board.
[[noreturn]] void fatal(const std::string& what);

}  // namespace standin
