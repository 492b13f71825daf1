// Cuts products into tasks, and shares those among threads.
//
// A job is some rows of a Gemm and of those that follow it; a task is some columns of a job. Each
// worker starts on its own stretch of the tasks, so that it streams consecutive weights, and then
// claims what is left of the others', so that a slow core holds nobody up. K is never split, so
// results do not depend on the number of threads.
#include "cpu/driver.h"

#include <thread>
#include <vector>

#include "core/scratch.h"
#include "core/threads.h"
#include "cpu/blocks.h"
#include "cpu/product.h"

namespace rknn::cpu {
namespace {

constexpr int64_t kWorkPerWorker = 1 << 19;  // multiply-adds that outweigh waking a thread
constexpr int64_t kStreamingRows = 8;        // reading a weight costs about as much as this many
constexpr int64_t kPrivateRows = 4;  // so few rows are cheaper to prepare again than to await
constexpr int64_t kPrefetchBytes = 384 << 10;  // most of a Cortex-A76's L2
constexpr int64_t kTasksPerWorker = 4;
constexpr int64_t kNarrowParts = 4;  // one for each big core

struct alignas(64) Counter {
  int64_t value = 0;

  int64_t claim() { return std::atomic_ref(value).fetch_add(1, std::memory_order_acq_rel); }
  int64_t read() { return std::atomic_ref(value).load(std::memory_order_acquire); }
};

struct Job {
  int64_t first_product, products;
  int64_t rows, n, bytes;
  int64_t first_task = 0, task_columns = 0;
  int64_t shared = -1;  // its index among the jobs whose rows the workers prepare together
};

struct SharedRows {
  int64_t offset;
  Counter claimed{}, done{};
};

// In int8 multiply-adds. The prologue costs about as much as a block, and the epilogue as a group.
double work_of(const Gemm& gemm, int64_t rows) {
  return double(std::max(rows, kStreamingRows)) * (gemm.weights.padded_n() + kBlockN) *
         (gemm.weights.padded_k() + kGroupK) * (gemm.is_integer() ? 1 : 2);
}

// Into how many jobs the rows go, for one of `count` products. Narrow weights have too few columns
// to share out. The number of threads has no say, as float sums depend on a job's rows.
int64_t parts_of(const Gemm& gemm, int64_t count) {
  const int64_t parts = ceil_div(gemm.m, Product::max_rows(gemm));
  if (!Product::is_narrow(gemm) || work_of(gemm, gemm.m) < 2 * kWorkPerWorker) return parts;
  return std::max(parts, std::min(gemm.m / kStreamingRows, ceil_div(kNarrowParts, count)));
}

class Schedule {
 public:
  void run(std::span<const Gemm> gemms) {
    plan_jobs(gemms);
    if (jobs_.empty()) return;
    plan_tasks();
    run_workers(workers_, [this] { work(); });
  }

  void prefetch(std::span<const Gemm> gemms, int worker, const IsNeeded& is_needed) {
    plan_jobs(gemms);
    if (jobs_.empty()) return;
    plan_tasks();
    if (worker >= workers_) return;
    int64_t budget = kPrefetchBytes;
    const auto fetch = [&](const void* data, int64_t bytes) {
      for (int64_t i = 0; data && i < bytes; i += 64, budget -= 64) {
        if (budget <= 0 || (i % 1024 == 0 && is_needed())) return void(budget = 0);
        __builtin_prefetch(static_cast<const char*>(data) + i, 0, 2);
      }
    };
    const int64_t first = stretch_start(worker), end = stretch_start(worker + 1);
    for (int64_t task = first; task < end && budget > 0; ++task) {
      const Job& job = job_of(task);
      const int64_t column = (task - job.first_task) * job.task_columns;
      const int64_t columns = std::min(job.task_columns, job.n - column);
      for (const Product& product : products_of(job)) {
        const Gemm& gemm = product.gemm();
        const Weights& weights = gemm.weights;
        if (task == first) fetch(gemm.prologue.scales, 4 * weights.k);
        if (gemm.epilogue.scales) fetch(gemm.epilogue.scales + column, 4 * columns);
        const Block block = locate(weights, column, 0);
        const int64_t values = columns * stretch_end(weights, 0);
        fetch(block.steps, values / kGroupK);
        fetch(block.data, weights.bytes_of(values));
      }
    }
  }

 private:
  std::span<const Product> products_of(const Job& job) const {
    return {products_.data() + job.first_product, size_t(job.products)};
  }
  int64_t stretch_start(int64_t worker) const { return tasks_ * worker / workers_; }

  void plan_jobs(std::span<const Gemm> gemms) {
    products_.clear(), jobs_.clear();
    double work = 0;
    for (size_t first = 0, end; first < gemms.size(); first = end) {
      for (end = first + 1; end < gemms.size() && gemms[end].follows_previous;) ++end;
      const int64_t m = gemms[first].m, n = gemms[first].weights.n;
      const int64_t parts = n ? parts_of(gemms[first], gemms.size()) : 0;
      for (int64_t part = 0, row = 0; part < parts; ++part) {
        Job job{std::ssize(products_), int64_t(end - first), m / parts + (part < m % parts), n, 0};
        for (const Gemm& gemm : gemms.subspan(first, end - first)) {
          job.bytes += products_.emplace_back(gemm, row, job.rows).bytes();
          work += work_of(gemm, job.rows);
        }
        jobs_.push_back(job);
        row += job.rows;
      }
    }
    workers_ =
        work < 2 * kWorkPerWorker ? 1 : std::min<double>(work / kWorkPerWorker, max_workers());
  }

  void plan_tasks() {
    int64_t blocks = 0;
    for (const Job& job : jobs_) blocks += ceil_div(job.n, kBlockN);
    const int64_t fair = workers_ == 1 ? blocks : ceil_div(blocks, workers_ * kTasksPerWorker);
    tasks_ = 0;
    for (Job& job : jobs_) {
      // Even widths keep the epilogue on whole strips.
      const int64_t columns = std::min(products_of(job)[0].best_columns(), fair * kBlockN);
      job.task_columns = columns > kBlockN ? columns / (2 * kBlockN) * 2 * kBlockN : columns;
      job.first_task = tasks_;
      tasks_ += ceil_div(job.n, job.task_columns);
    }
    workers_ = std::min(workers_, tasks_);
    arrivals_ = {};
    next_task_.resize(workers_);
    shared_.clear();
    int64_t shared_bytes = 0;
    for (int64_t worker = 0; worker < workers_; ++worker) {
      const int64_t start = next_task_[worker].value = stretch_start(worker);
      Job& job = job_of(start);
      if (start == job.first_task || job.rows <= kPrivateRows || job.shared >= 0) continue;
      job.shared = shared_.size();
      shared_.push_back({shared_bytes});
      shared_bytes += job.bytes;
    }
    shared_memory_ = shared_scratch_.get<uint8_t>(shared_bytes);
  }

  Job& job_of(int64_t task) {
    return std::ranges::upper_bound(jobs_, task, {}, &Job::first_task)[-1];
  }

  // Prepares tile `index` of the job's products taken together, if there is one.
  bool prepare_tile(const Job& job, uint8_t* prepared, int64_t index) const {
    for (const Product& product : products_of(job)) {
      if (index < product.tiles()) return product.prepare(prepared, index), true;
      index -= product.tiles(), prepared += product.bytes();
    }
    return false;
  }

  const uint8_t* prepare(const Job& job) {
    if (job.shared < 0) {
      thread_local Scratch own;
      uint8_t* prepared = own.get<uint8_t>(job.bytes);
      for (int64_t index = 0; prepare_tile(job, prepared, index);) ++index;
      return prepared;
    }
    SharedRows& rows = shared_[job.shared];
    uint8_t* prepared = shared_memory_ + rows.offset;
    for (bool more = true; more;) {
      // A tile that throws counts as done, or the others would wait for ever. The call still fails.
      try {
        more = prepare_tile(job, prepared, rows.claimed.claim());
      } catch (...) {
        rows.done.claim();
        throw;
      }
      if (more) rows.done.claim();
    }
    int64_t tiles = 0;
    for (const Product& product : products_of(job)) tiles += product.tiles();
    while (rows.done.read() < tiles) std::this_thread::yield();
    return prepared;
  }

  void work() {
    const int64_t self = arrivals_.claim();
    const Job* current = nullptr;
    const uint8_t* prepared = nullptr;
    for (int64_t turn = 0; turn < workers_; ++turn) {
      const int64_t owner = (self + turn) % workers_, end = stretch_start(owner + 1);
      for (int64_t task; (task = next_task_[owner].claim()) < end;) {
        const Job& job = job_of(task);
        if (current != &job) current = &job, prepared = prepare(job);
        const int64_t column = (task - job.first_task) * job.task_columns;
        const uint8_t* rows = prepared;
        for (const Product& product : products_of(job)) {
          product.compute(rows, column, std::min(job.task_columns, job.n - column));
          rows += product.bytes();
        }
      }
    }
  }

  std::vector<Product> products_;
  std::vector<Job> jobs_;
  int64_t workers_ = 0, tasks_ = 0;
  std::vector<Counter> next_task_;
  std::vector<SharedRows> shared_;
  Scratch shared_scratch_;
  uint8_t* shared_memory_ = nullptr;
  Counter arrivals_;
};

}  // namespace

void run(std::span<const Gemm> gemms) {
  thread_local Schedule schedule;  // kept for its memory
  schedule.run(gemms);
}

void prefetch(std::span<const Gemm> gemms, int worker, const IsNeeded& is_needed) {
  thread_local Schedule schedule;
  schedule.prefetch(gemms, worker, is_needed);
}

}  // namespace rknn::cpu
