#include "npu/cores.h"

#include <pthread.h>

#include <algorithm>

namespace rknn::npu {
namespace {

void execute(Job& job, std::mutex& core) {
  Context& first = *job.runs.front().context;
  if (job.ring_slot) first.sync(*job.ring_slot, abi::kToDevice);
  for (const Job::Run& run : job.runs) {
    run.context->bind(job.rows, run.a, run.b, run.c);
    const std::lock_guard alone(core);
    run.context->run();
  }
  first.sync(*job.c, abi::kFromDevice);
}

bool share_a_context(const Job& one, const Job& other) {
  return std::ranges::find_first_of(one.runs, other.runs, {}, &Job::Run::context,
                                    &Job::Run::context) != one.runs.end();
}

}  // namespace

bool Cores::Lane::is_ready() const {
  return !failed && !queue.empty() && started.size() < kThreadsPerCore &&
         std::ranges::none_of(
             started, [&](const Job* job) { return share_a_context(*job, *queue.front()); });
}

Cores::Cores(const std::vector<int>& ids) : lanes_(ids.size()) {
  for (size_t i = 0; i < ids.size(); ++i) lanes_[i].id = ids[i];
}

Cores::~Cores() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  for (Lane& lane : lanes_) {
    lane.has_work.notify_all();
    for (std::thread& thread : lane.threads) thread.join();
  }
}

void Cores::submit(Job& job) {
  Lane& lane = lanes_[job.lane];
  const std::lock_guard lock(mutex_);
  if (lane.threads.size() < std::min(kThreadsPerCore, lane.queue.size() + lane.started.size() + 1))
    lane.threads.emplace_back([this, &lane] { serve(lane); });
  lane.queue.push_back(&job);
}

void Cores::wake() {
  for (Lane& lane : lanes_) {
    std::unique_lock lock(mutex_);
    if (!lane.is_ready()) continue;
    lock.unlock();
    lane.has_work.notify_one();
  }
}

void Cores::wait(Job& job) {
  Lane& lane = lanes_[job.lane];
  std::unique_lock lock(mutex_);
  // A caller that would only sleep runs the job itself, so it never waits for a thread to wake.
  const bool adopted = lane.is_ready() && lane.queue.front() == &job;
  if (adopted) take(lane);
  lock.unlock();
  wake();
  if (adopted) {
    finish(lane, job);
    wake();
  }
  lock.lock();
  job_done_.wait(lock, [&] { return job.done; });
  if (job.error) std::rethrow_exception(job.error);
}

void Cores::cancel() {
  std::unique_lock lock(mutex_);
  for (Lane& lane : lanes_) lane.queue.clear();
  job_done_.wait(lock,
                 [&] { return std::ranges::all_of(lanes_, std::ranges::empty, &Lane::started); });
  for (Lane& lane : lanes_) lane.failed = false;
}

void Cores::serve(Lane& lane) {
  pthread_setname_np(pthread_self(), "rknn-core");
  for (;;) {
    std::unique_lock lock(mutex_);
    lane.has_work.wait(lock, [&] { return stopping_ || lane.is_ready(); });
    if (stopping_) return;
    Job& job = take(lane);
    const bool has_more = lane.is_ready();
    lock.unlock();
    if (has_more) lane.has_work.notify_one();
    finish(lane, job);
  }
}

Job& Cores::take(Lane& lane) {
  Job& job = *lane.queue.front();
  lane.queue.pop_front();
  lane.started.push_back(&job);
  return job;
}

void Cores::finish(Lane& lane, Job& job) {
  try {
    execute(job, lane.core);
  } catch (...) {
    job.error = std::current_exception();
  }
  {
    const std::lock_guard lock(mutex_);
    lane.failed |= bool(job.error);
    job.done = true;
    std::erase(lane.started, &job);
  }
  job_done_.notify_one();
}

}  // namespace rknn::npu
