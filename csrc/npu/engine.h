// The NPU engine, as the rest of the library sees it. Every function is safe from any thread, in a
// forked child and during exit, and throws if a TORCH_RKNN_ variable is not valid.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "npu/abi.h"
#include "npu/chooser.h"
#include "npu/progress.h"
#include "npu/system.h"

namespace rknn::npu {

// Returns whether the NPU finished the call. If not, `done` tells the CPU where to go on from.
bool run(std::span<const Gemm> gemms, Progress& done);

// Copies `packed` into NPU memory, tiled for this chip, and returns the copy, which must not be
// written. Returns null if no NPU would read it in place.
uint8_t* place(const Packed& packed);
void release(const void* address);
bool is_placed(const void* address);

Settings settings();
void configure(const Settings& settings);

// Frees contexts and work buffers, and forgets failures, checks and measurements.
void reset();

// What this machine would do with the product, as far as is known without touching the device.
Forecast forecast(const Gemm& gemm);

struct Report {
  struct Key {
    int64_t k, n;  // 0 for the shapes that came after the table was full
    Encoding encoding;
    const Type* type;  // null on the CPU
    bool in_place;
    const char* reason;

    auto operator<=>(const Key&) const = default;
  };
  struct Count {
    int64_t min_rows, max_rows, calls;
  };

  int64_t npu_calls = 0, cpu_calls = 0;
  std::map<Key, Count> tally;  // kept only while there is a choice of engine
  const Chip* chip = nullptr;
  const char* unavailable = nullptr;
  int cores = 0;  // 0 until the device is open
  int64_t contexts = 0, buffers = 0, resident_bytes = 0;
  std::vector<int> domains;
};

Report report();
void clear_report();

struct Diagnosis {
  Board board;
  int cores = 0;
  std::string runtime_path;
  std::vector<std::pair<std::string, std::string>> checks;  // a type, and "ok" or why not
  std::vector<Fault> problems;
};

// Opens the device and checks every type.
Diagnosis diagnose();

// Asks the runtime, which is not known to answer for a matmul context.
abi::Versions versions();

// Called with no lock held, once for each reason. The default, and null, write to stderr.
void set_warning_handler(void (*handler)(const char* text));

}  // namespace rknn::npu
