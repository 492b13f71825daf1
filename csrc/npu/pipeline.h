// Runs one call's products on the NPU, a tile at a time:
//
//   host   prologue -> A, stage -> ring | next tiles ...         | check, C -> epilogue
//   core                                | sync, bind, run, sync  |
//
// Each core has up to two tiles in flight, so the host works on one while the core runs the other.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "core/stages.h"
#include "npu/cores.h"
#include "npu/heap.h"
#include "npu/progress.h"

namespace rknn::npu {

struct Product {
  const Gemm* gemm;
  Route route;                   // unset if the product is empty
  Resident* resident = nullptr;  // set if the route is in place
};

class Pipeline {
 public:
  struct Resources {
    Domains& domains;
    Contexts& contexts;
    Heap& heap;
    Cores& cores;
    int64_t max_rows;
    uint64_t& random;
  };

  // Goes on from `done`, and keeps it up to date whatever is thrown.
  Pipeline(Resources resources, std::span<const Product> products, Progress& done);
  Pipeline(const Pipeline&) = delete;
  ~Pipeline();

  // Returns false if it stopped at weights that hold an infinity or NaN, which no NPU is known to
  // propagate.
  bool run();

 private:
  // Rows of one product, prepared as native A.
  struct Chunk {
    size_t product;
    Split split;
    int64_t row, rows;
    Domain* domain;
    std::shared_ptr<Buffer> a{};
    Cells cells{};
    std::vector<RowStats> stats{};
    std::vector<bool> left_to_cpu{};  // float rows that are not finite
  };

  struct Tile {
    std::shared_ptr<const Chunk> chunk;
    int64_t slice, column, width;  // the width is padded
    Weights b{};
    int64_t first_channel = 0;  // of the tile within `b`
    std::vector<const void*> sums{};
    Job job{};
  };

  Domain& enter_domain(const Product& product);
  std::shared_ptr<const Chunk> prepare(size_t index, Domain& domain, int64_t row, int64_t rows);
  bool submit(const std::shared_ptr<const Chunk>& chunk, int64_t slice);
  bool stage(const Product& product, Tile& tile);
  void add_runs(const Product& product, Tile& tile);
  void retire();
  void retire_all();
  void check(const Tile& tile);
  void write_output(const Tile& tile);

  Resources use_;
  std::span<const Product> products_;
  Progress& done_;
  std::deque<Tile> in_flight_;
  int64_t submitted_ = 0;
};

}  // namespace rknn::npu
