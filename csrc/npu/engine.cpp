#include "npu/engine.h"

#include <pthread.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "npu/session.h"

namespace rknn::npu {
namespace {

// None of these has a destructor, because other threads may run products while the process exits.
constinit std::mutex mutex;
constinit Session* session = nullptr;
constinit bool has_exit_handler = false;
constinit std::atomic<bool> cpu_only = false;
constinit std::atomic<int64_t> npu_calls = 0, cpu_calls = 0;
constinit std::atomic<void (*)(const char*)> warning_handler = nullptr;

// Holds the session, which it makes on first use, and gives its warnings once it has let go.
class Locked {
 public:
  Locked() {
    if (!session) session = new Session;
  }
  ~Locked();

  Session* operator->() const { return session; }

 private:
  std::unique_lock<std::mutex> lock_{mutex};
};

Locked::~Locked() {
  cpu_only.store(session->is_cpu_only(), std::memory_order_relaxed);
  // Handlers run in reverse order, so this one must follow whatever the runtime's first use set up.
  if (session->has_started() && !std::exchange(has_exit_handler, true))
    std::atexit([] { Locked()->at_exit(); });
  const std::vector<std::string> warnings = session->take_warnings();
  lock_.unlock();
  for (const std::string& text : warnings) {
    const auto handler = warning_handler.load();
    handler ? handler(text.c_str()) : void(std::fprintf(stderr, "%s\n", text.c_str()));
  }
}

[[maybe_unused]] const int kForkHandlers = pthread_atfork(
    [] {
      mutex.lock();
      if (session) session->before_fork();
    },
    [] { mutex.unlock(); },
    [] {
      if (session) session->in_child();
      mutex.unlock();
    });

}  // namespace

bool run(std::span<const Gemm> gemms, Progress& done) {
  const bool finished = !cpu_only.load(std::memory_order_relaxed) && Locked()->run(gemms, done);
  (finished ? npu_calls : cpu_calls).fetch_add(1, std::memory_order_relaxed);
  return finished;
}

uint8_t* place(const Packed& packed) { return Locked()->place(packed); }
void release(const void* address) { Locked()->release(address); }
bool is_placed(const void* address) { return Locked()->is_placed(address); }
Settings settings() { return Locked()->settings(); }
void configure(const Settings& settings) { Locked()->configure(settings); }
void reset() { Locked()->reset(); }
Forecast forecast(const Gemm& gemm) { return Locked()->forecast(gemm); }
Diagnosis diagnose() { return Locked()->diagnose(); }
abi::Versions versions() { return Locked()->versions(); }
void set_warning_handler(void (*handler)(const char*)) { warning_handler = handler; }

Report report() {
  Report report = Locked()->report();
  report.npu_calls = npu_calls;
  report.cpu_calls = cpu_calls;
  return report;
}

void clear_report() {
  Locked()->clear_report();
  npu_calls = cpu_calls = 0;
}

}  // namespace rknn::npu
