#include "controls.h"

#include <fcntl.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <thread>

#include "abi.h"
#include "hardware.h"

namespace standin {
namespace {

void apply(Settings& to, const std::string& key, const std::string& value) {
  if (key == "chip") return to.chip.set(chip_index(value));
  if (key == "witness") {
    return to.witness_fd.set(open(value.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  }
#define X(name, initial) \
  if (key == #name) return to.name.set(std::stoll(value, nullptr, 0));
  STANDIN_SETTINGS(X)
#undef X
  fatal("no setting is called " + key);
}

void apply(Settings& to, const char* text) {
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    const size_t equals = word.find('=');
    apply(to, word.substr(0, equals), word.substr(equals + 1));
  }
}

void start_again(Settings& to) {
#define X(name, initial) to.name.set(initial);
  STANDIN_SETTINGS(X)
#undef X
  if (const char* text = std::getenv("RKNN_STANDIN")) apply(to, text);
}

}  // namespace

Counters counters;

Settings& settings() {
  static Settings current;
  [[maybe_unused]] static const bool configured = (start_again(current), true);
  return current;
}

bool fails_now(Number& countdown) {
  if (countdown == 0) return false;
  // It skips zero, which means off, and stays negative while calls fail.
  if (countdown.add(-1) > 0) return false;
  countdown.set(-1);
  if (settings().failures.add(-1) < 0) return false;
  counters.injected.add();
  return true;
}

void spend(double nanoseconds) {
  // A sleep overshoots by more than a short call takes, so time is owed, and paid in larger sums.
  using Span = std::chrono::duration<double, std::nano>;
  constexpr Span kLeastSleep = std::chrono::microseconds(50), kMostCredit = 4 * kLeastSleep;
  thread_local Span owed{};
  if ((owed += Span(nanoseconds)) < kLeastSleep) return;
  const auto start = std::chrono::steady_clock::now();
  std::this_thread::sleep_for(owed);
  owed = std::max(owed - (std::chrono::steady_clock::now() - start), -kMostCredit);
}

void spend_on_caches(int64_t bytes) {
  if (settings().cache_gbps) spend(double(bytes) / settings().cache_gbps);
}

int refuse(int status) {
  counters.refusals.add();
  return status;
}

int violation(const std::string& what) {
  counters.violations.add();
  std::fprintf(stderr, "stand-in librknnrt: violation: %s\n", what.c_str());
  return kBadParameter;
}

void fatal(const std::string& what) {
  std::fprintf(stderr, "stand-in librknnrt: fatal: %s\n", what.c_str());
  std::abort();
}

STANDIN_EXPORT void standin_configure(const char* text) { apply(settings(), text); }

STANDIN_EXPORT void standin_restore() { start_again(settings()); }

// JSON, valid until this thread's next call.
STANDIN_EXPORT const char* standin_counters() {
  thread_local std::string text;
  text.clear();
#define X(name) text += ", \"" #name "\": " + std::to_string(counters.name);
  STANDIN_COUNTERS(X)
#undef X
  text[0] = '{';
  text += '}';
  return text.c_str();
}

}  // namespace standin
