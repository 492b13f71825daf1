// A team runs many regions, each on the results of the last. Built with the thread sanitizer.
#include <cstdio>
#include <stdexcept>
#include <thread>
#include <vector>

#include "core/base.h"
#include "core/threads.h"

namespace {

constexpr int kThreads = 4, kValues = 64, kRegions = 300;

void at_once(int count, rknn::ThreadPool::Task task, const void* context) {
  std::vector<std::jthread> threads;
  for (int i = 0; i < count; ++i) threads.emplace_back(task, context);
}

// As a pool does whose other threads never get a core.
void in_turn(int count, rknn::ThreadPool::Task task, const void* context) {
  for (int i = 0; i < count; ++i) task(context);
}

// Returns how many pieces the helpers did. The first piece of a region can wait for one of them.
int count_up(bool awaits_help) {
  std::vector<int> values(kValues), next(kValues);
  std::atomic<int> helped = 0;
  const auto lead = [&] {
    const auto leader = std::this_thread::get_id();
    for (int region = 0; region < kRegions; ++region, values.swap(next)) {
      rknn::parallel_for(kValues, 1, [&](int64_t i, int64_t) {
        helped += std::this_thread::get_id() != leader;
        while (awaits_help && region == kRegions / 2 && !helped) std::this_thread::yield();
        next[i] = values[kValues - 1 - i] + 1;
      });
    }
  };
  rknn::run_as_team(lead, [](int helper, const rknn::IsNeeded&) {
    RKNN_CHECK(helper >= 1 && helper < rknn::max_workers(), "helper ", helper);
  });
  RKNN_CHECK(values == std::vector<int>(kValues, kRegions), "a region ran out of turn");
  return helped;
}

bool passes_on_an_error() {
  const auto fail = [](int64_t i, int64_t) { RKNN_CHECK(i != 7, "seven"); };
  try {
    rknn::run_as_team([&] { rknn::parallel_for(kValues, 1, fail); }, [](int, const auto&) {});
  } catch (const std::exception&) {
    return true;
  }
  return false;
}

}  // namespace

int main() {
  rknn::set_thread_pool({[] { return kThreads; }, at_once});
  const bool has_helpers = rknn::max_workers() > 1;  // not on a single core
  RKNN_CHECK((count_up(has_helpers) > 0) == has_helpers && passes_on_an_error(), "at once");
  rknn::set_thread_pool({[] { return kThreads; }, in_turn});
  RKNN_CHECK(count_up(false) == 0 && passes_on_an_error(), "in turn");
  std::puts("ok");
}
