#include "core/chips.h"

#include <string>

#include "core/base.h"

namespace rknn {
namespace {

template <int... kTypes>
constexpr uint32_t kTypeSet = ((1u << kTypes) | ...);

// clang-format off
constexpr Chip kChips[] = {
    // name, cores, matmul types, runtime segment, then {A cell, tile N, tile K, safe K} for fp16, int8, int4
    {"rk3588",  3, kTypeSet<1, 2, 3, 4, 9, 10>,    8192, {8, 16, 32, 2048}, {16, 32, 32, 8192}, {32, 64, 32, 8192}},
    {"rk3576",  2, kTypeSet<1, 2, 4, 5, 7, 8, 11>, 4096, {8, 16, 32, 2048}, {16, 32, 32, 4096}, {32, 64, 32, 4096}},
    {"rv1126b", 1, kTypeSet<1, 2, 4, 5, 7, 8, 11>, 4096, {8, 16, 32, 2048}, {16, 32, 32, 4096}, {32, 64, 32, 4096}},
    {"rk3562",  1, kTypeSet<1, 2>,                 0,    {8, 8, 32, 2048},  {16, 16, 32, 8192}, {}},
    {"rk3566",  1, kTypeSet<1, 2>,                 0,    {4, 8, 16, 2048},  {8, 16, 32, 8192},  {}},
    {"rk3568",  1, kTypeSet<1, 2>,                 0,    {4, 8, 16, 2048},  {8, 16, 32, 8192},  {}},
};
// clang-format on

}  // namespace

std::span<const Chip> chips() { return kChips; }

const Chip& find_chip(std::string_view name) {
  std::string names;
  for (const Chip& chip : kChips) {
    if (name == chip.name) return chip;
    names += (names.empty() ? "" : ", ") + std::string(chip.name);
  }
  fail("expected one of the chips ", names, "; got '", name, "'");
}

const Chip& neutral_chip() { return kChips[0]; }

Tiling packed_tiling(const Chip& chip, Encoding encoding) {
  // No NPU reads stepped weights, and a chip without int4 leaves that type to the CPU.
  const bool native = encoding != Encoding::kStepped4 && chip.shape(encoding).a_cell != 0;
  const NativeShape& shape = (native ? chip : neutral_chip()).shape(encoding);
  return {shape.tile_n, shape.tile_k, shape.safe_k};
}

}  // namespace rknn
