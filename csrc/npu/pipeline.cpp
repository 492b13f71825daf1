#include "npu/pipeline.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/scratch.h"
#include "core/threads.h"
#include "cpu/kernels.h"
#include "npu/staging.h"

namespace rknn::npu {
namespace {

constexpr int kTilesPerCore = 2;
constexpr int64_t kPieceValues = 16384;  // less than this is not worth another thread
constexpr int64_t kStagedPieceValues = 1 << 17;
constexpr int64_t kPrologueRows = 8;  // fill whole cache lines of a cell, so threads share none
constexpr int64_t kEpilogueRows = 16;

// Of the sum of the products' magnitudes: a hundred times what boards show, and a small part of
// what a lost or stale result is off by.
constexpr double kFloatTolerance = 0x1p-10;
constexpr int kMostDraws = 3;

// Calls body(begin, end) for each longest range within [begin, end) whose flags equal `wanted`.
template <class Body>
void for_each_range(const std::vector<bool>& flags, bool wanted, int64_t begin, int64_t end,
                    Body body) {
  for (int64_t stop = begin; begin < end; begin = stop) {
    while (stop < end && flags[stop] == flags[begin]) ++stop;
    if (flags[begin] == wanted) body(begin, stop);
  }
}

// Two pieces for each worker, of whole `unit`s of rows: neighbouring rows are neighbours in native
// A and C, so small pieces would interleave.
int64_t grain_of(int64_t rows, int64_t row_values, int64_t unit) {
  return std::max(round_up(ceil_div(kPieceValues, row_values), unit), even_grain(rows / 2, unit));
}

// Prepares a few rows into `cells` from `slot` on. One row's cells lie a power of two apart, where
// they evict each other from the cache, so the rows meet in a small A first.
void write_rows(const Gemm& gemm, int64_t row, int64_t rows, const Cells& cells, int64_t slot,
                RowStats* stats) {
  thread_local Scratch scratch;
  const int64_t cell_bytes = cells.cell * size_of(cells.dtype), run_bytes = rows * cell_bytes;
  const int64_t count = gemm.weights.padded_k() / cells.cell;
  const bool direct = cells.rows <= kPrologueRows;
  Cells small = cells;
  if (!direct) small.data = scratch.get<uint8_t>(count * run_bytes), small.rows = rows;
  for (int64_t i = 0; i < rows; ++i) {
    const RowStats found = active<Stages>().prologue(gemm, row + i, small, direct ? slot + i : i);
    if (cells.digit == 0) stats[i] = found;
  }
  for (int64_t cell = 0; cell < count && !direct; ++cell) {
    std::memcpy(static_cast<uint8_t*>(cells.data) + (cell * cells.rows + slot) * cell_bytes,
                static_cast<const uint8_t*>(small.data) + cell * run_bytes, run_bytes);
  }
}

// The fp32 sums of `rows` rows whose digits lie `digit_rows` apart, as a native C of their own.
// They last until this thread's next call: the NPU's C must not be written.
const void* join_digits(const Sums& sums, int64_t rows, int64_t digit_rows, int64_t columns) {
  thread_local Scratch scratch;
  const int64_t count = rows * columns;
  uint32_t* totals = scratch.get<uint32_t>(cpu::kDigits * count);
  for (int digit = 0; digit < cpu::kDigits; ++digit)
    active<Staging>().add_parts(sums, digit * digit_rows, rows, columns, totals + digit * count);
  active<cpu::Kernels>().join_digits(totals, count, count);
  return totals;
}

}  // namespace

Pipeline::Pipeline(Resources resources, std::span<const Product> products, Progress& done)
    : use_(resources), products_(products), done_(done) {}

Pipeline::~Pipeline() {
  if (in_flight_.empty()) return;
  use_.cores.cancel();
  use_.contexts.clear();  // what is bound to them is no longer known
}

bool Pipeline::run() {
  size_t index = done_.product;
  int64_t row = done_.row, slice = done_.slice;
  for (; index < products_.size(); ++index, row = 0) {
    const Product& product = products_[index];
    if (!product.route.type) continue;
    Domain& domain = enter_domain(product);
    if (product.resident) use_.heap.prepare(*product.resident, product.route.type->b);
    bool finite = !product.resident || product.resident->finite;
    for (; finite && row < product.gemm->m; slice = 0) {
      const auto chunk = prepare(index, domain, row, slice > 0 ? done_.rows : 0);
      while (finite && slice < chunk->split.slices()) finite = submit(chunk, slice++);
      row += chunk->rows;
    }
    if (!finite) break;
  }
  retire_all();
  if (index < products_.size()) return false;
  done_.product = index;
  return true;
}

// Only one domain is active at a time, for runs, syncs and allocations alike.
Domain& Pipeline::enter_domain(const Product& product) {
  if (product.resident) use_.domains.note_use(product.resident->slab->domain->id());
  const int id = product.resident ? product.resident->slab->domain->id() : use_.domains.ring_id();
  if (!in_flight_.empty() && in_flight_.back().chunk->domain->id() != id) retire_all();
  return *use_.domains.open(id);
}

// With `rows` of 0, the split decides.
std::shared_ptr<const Pipeline::Chunk> Pipeline::prepare(size_t index, Domain& domain, int64_t row,
                                                         int64_t rows) {
  const Gemm* gemm = products_[index].gemm;
  const Route& route = products_[index].route;
  use_.cores.wake();

  const Split split(*gemm, route, use_.cores.count(), use_.max_rows);
  if (rows == 0) rows = std::min(split.chunk_rows(gemm->m), gemm->m - row);
  auto chunk = std::make_shared<Chunk>(Chunk{index, split, row, rows, &domain});
  const int64_t k = gemm->weights.padded_k(), slots = split.slots(rows);
  const int64_t digits = rows_per_row(*route.type, *gemm), used = rows * digits;
  const int64_t bytes = route.type->a_bytes(slots * k);
  chunk->a = chunk->domain->take(Domain::kInput, bytes);
  chunk->cells = {chunk->a->data(), route.type->integer ? DType::kInt8 : DType::kFloat16,
                  route.layout.a_cell, slots};

  chunk->stats.resize(rows);
  parallel_for(rows, grain_of(rows, k, kPrologueRows), [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kPrologueRows) {
      for (Cells cells = chunk->cells; cells.digit < digits; ++cells.digit) {
        write_rows(*gemm, row + first, std::min(kPrologueRows, end - first), cells,
                   cells.digit * rows + first, &chunk->stats[first]);
      }
    }
  });
  const int64_t cell_bytes = route.type->a_bytes(route.layout.a_cell);
  for (int64_t at = used * cell_bytes; used < slots && at < bytes; at += slots * cell_bytes)
    std::memset(chunk->a->data() + at, 0, (slots - used) * cell_bytes);
  chunk->domain->owner().sync(*chunk->a, abi::kToDevice);

  // The CPU's float kernels tell infinities from NaN, so they take such rows.
  chunk->left_to_cpu.resize(rows);
  for (int64_t i = 0; i < rows && !route.type->integer; ++i)
    chunk->left_to_cpu[i] = std::isnan(chunk->stats[i].scale);
  return chunk;
}

bool Pipeline::submit(const std::shared_ptr<const Chunk>& chunk, int64_t slice) {
  if (std::ssize(in_flight_) == kTilesPerCore * use_.cores.count()) retire();
  const Product& product = products_[chunk->product];
  const int64_t column = chunk->split.column(slice);
  Tile& tile =
      in_flight_.emplace_back(Tile{chunk, slice, column, chunk->split.column(slice + 1) - column});
  if (product.resident) {
    tile.b = product.gemm->weights;
    tile.first_channel = column;
  } else if (!stage(product, tile)) {
    in_flight_.pop_back();
    return false;
  }
  // A resident slice stays with its core; others take turns, which spreads a batch of small ones.
  tile.job.lane = (product.resident ? slice : submitted_) % use_.cores.count();
  ++submitted_;
  add_runs(product, tile);
  use_.cores.submit(tile.job);
  return true;
}

bool Pipeline::stage(const Product& product, Tile& tile) {
  use_.cores.wake();
  const Weights& source = product.gemm->weights;
  const int64_t k = source.padded_k();
  tile.b = product.route.native(source, tile.width);
  tile.job.ring_slot = tile.chunk->domain->take(Domain::kInput, tile.b.bytes_of(tile.width * k));
  tile.b.data = tile.job.ring_slot->data();

  const auto stage = active<Staging>().stage;
  std::atomic<bool> finite = true;
  // Each row of a plain [K, N] matrix costs a TLB miss, which wider pieces spread over more values.
  parallel_for(
      tile.width,
      round_up(ceil_div(kStagedPieceValues, k), source.is_packed() ? kBlockN : 4 * kBlockN),
      [&](int64_t begin, int64_t end) {
        if (!stage(source, tile.column, tile.b, begin, end)) finite = false;
      });
  return finite;
}

void Pipeline::add_runs(const Product& product, Tile& tile) {
  const Chunk& chunk = *tile.chunk;
  const Type& type = *product.route.type;
  Job& job = tile.job;
  job.rows = chunk.cells.rows;
  const int64_t segments = chunk.split.segments(), c_bytes = 4 * job.rows * tile.width;
  job.c = chunk.domain->take(Domain::kOutput, segments * c_bytes);
  Buffer& b = product.resident ? product.resident->slab->buffer : *job.ring_slot;
  const auto part = [&](Buffer& buffer, int64_t offset, int64_t bytes) {
    return segments == 1 ? buffer.whole() : buffer.view(offset, bytes);
  };

  for (int64_t segment = 0; segment < segments; ++segment) {
    const int64_t depth = segment * tile.b.tiling.segment_k;
    const int64_t k = std::min<int64_t>(tile.b.tiling.segment_k, tile.b.padded_k() - depth);
    const uint8_t* weights = tile.b.data + tile.b.native_offset_bytes(tile.first_channel, depth);
    const int64_t b_offset = weights - b.data(), b_bytes = tile.b.bytes_of(k * tile.width);
    auto [context, must_bind_b] =
        use_.contexts.lease({chunk.domain->id(), use_.cores.id(job.lane), &type, k, tile.width},
                            product.route.layout, product.resident ? weights : nullptr);
    job.runs.push_back({std::move(context),
                        part(*chunk.a, type.a_bytes(job.rows * depth), type.a_bytes(job.rows * k)),
                        !must_bind_b       ? nullptr
                        : product.resident ? b.view(b_offset, b_bytes)
                                           : part(b, b_offset, b_bytes),
                        part(*job.c, segment * c_bytes, c_bytes)});
    tile.sums.push_back(job.c->data() + segment * c_bytes);
  }
}

void Pipeline::retire() {
  Tile& tile = in_flight_.front();
  const Chunk& chunk = *tile.chunk;
  use_.cores.wait(tile.job);
  check(tile);
  write_output(tile);

  done_.product = chunk.product;
  done_.row = chunk.row;
  done_.slice = (tile.slice + 1) % chunk.split.slices();
  if (done_.slice > 0) {
    done_.rows = chunk.rows;
    done_.columns_done = tile.column + tile.width;
    done_.rows_left_to_cpu = chunk.left_to_cpu;
  } else {
    for_each_range(chunk.left_to_cpu, true, 0, chunk.rows, [&](int64_t begin, int64_t end) {
      run_rows_on_cpu(*products_[chunk.product].gemm, chunk.row + begin, end - begin);
    });
    done_.row += chunk.rows;
  }
  in_flight_.pop_front();
}

void Pipeline::retire_all() {
  while (!in_flight_.empty()) retire();
}

// Runtimes have reported success and written nothing, so a sum of each tile is computed again. One
// that is near zero would prove nothing.
void Pipeline::check(const Tile& tile) {
  const Chunk& chunk = *tile.chunk;
  const Product& product = products_[chunk.product];
  const int64_t digits = rows_per_row(*product.route.type, *product.gemm);
  for (int draw = 0; draw < kMostDraws; ++draw) {
    use_.random = use_.random * 6364136223846793005 + 1442695040888963407;
    int64_t row = (use_.random >> 52) % (chunk.rows * digits);
    for (int64_t left = chunk.rows; left > 0 && !(chunk.stats[row % chunk.rows].scale > 0); --left)
      row = (row + 1) % (chunk.rows * digits);  // past rows that were written as zeros
    const int64_t column =
        (use_.random >> 32) % std::min(tile.width, product.gemm->weights.n - tile.column);
    const auto expected =
        active<Staging>().sum(chunk.cells, row, tile.b, tile.first_channel + column);

    const int64_t at = (column / 4 * tile.job.rows + row) * 4 + column % 4;
    double found = 0;
    for (const void* sums : tile.sums) {
      found += product.route.type->integer ? double(static_cast<const int32_t*>(sums)[at])
                                           : double(static_cast<const float*>(sums)[at]);
    }
    const double tolerance = kFloatTolerance * expected.magnitude;
    if (!(std::abs(found - expected.value) <= tolerance))
      throw Fault(std::string("the NPU gave a wrong result for ") + product.route.type->name,
                  kUpdateRemedy);
    if (std::abs(expected.value) > tolerance) return;
  }
}

void Pipeline::write_output(const Tile& tile) {
  const Chunk& chunk = *tile.chunk;
  const Product& product = products_[chunk.product];
  const Gemm& gemm = *product.gemm;
  const int64_t columns = std::min(tile.width, gemm.weights.n - tile.column);
  const bool has_digits = rows_per_row(*product.route.type, gemm) > 1;
  const auto epilogue = active<Stages>().epilogue;
  const int64_t grain = grain_of(chunk.rows, columns, kEpilogueRows);
  parallel_for(chunk.rows, grain, [&](int64_t first, int64_t last) {
    for_each_range(chunk.left_to_cpu, false, first, last, [&](int64_t begin, int64_t end) {
      const void* parts[kMostSegments];
      for (size_t i = 0; i < tile.sums.size(); ++i)
        parts[i] = static_cast<const int32_t*>(tile.sums[i]) + 4 * begin;
      Sums sums{parts, int(tile.sums.size()), 4, 4 * tile.job.rows};
      if (has_digits) {
        parts[0] = join_digits(sums, end - begin, chunk.rows, tile.width);
        sums = {parts, 1, 4, 4 * (end - begin)};
      }
      epilogue(gemm, {chunk.row + begin, end - begin, tile.column, columns}, sums,
               &chunk.stats[begin]);
    });
  });
}

}  // namespace rknn::npu
