#include "hardware.h"

#include <algorithm>
#include <initializer_list>

#include "controls.h"

namespace standin {
namespace {

constexpr Chip kChips[] = {
    {"rk3588", 3, {1, 2, 3, 4, 9, 10}, 16, 16, 32, 32, 8192, true},
    {"rk3576", 2, {1, 2, 4, 5, 7, 8, 11}, 16, 16, 32, 32, 4096, true},
    {"rv1126b", 1, {1, 2, 4, 5, 7, 8, 11}, 16, 16, 32, 32, 4096, true},
    {"rk3562", 1, {1, 2}, 16, 8, 32, 16, 0, true},
    {"rk3566", 1, {1, 2}, 8, 8, 16, 16, 0, false},
    {"rk3568", 1, {1, 2}, 8, 8, 16, 16, 0, false},
};

// A, B and C of matmul types 1 to 11.
constexpr Element kElements[][3] = {
    {kF16, kF16, kF32}, {kI8, kI8, kI32},  {kI8, kI8, kI8},   {kF16, kF16, kF16},
    {kF16, kI8, kF32},  {kF16, kI8, kF16}, {kF16, kI4, kF32}, {kF16, kI4, kF16},
    {kI8, kI8, kF32},   {kI4, kI4, kI16},  {kI8, kI4, kI32},
};

int tile_n_of(Element element) {
  return element == kF16 ? chip().f16_tile_n : element == kI8 ? chip().i8_tile_n : 64;
}

Attr attr_of(char name, Element element, std::initializer_list<int64_t> dims) {
  Attr attr{{name}, 0, {}, 0, element};
  int64_t count = 1;
  for (int64_t size : dims) count *= attr.dims[attr.rank++] = size;
  attr.bytes = count * bits_of(element) / 8;
  return attr;
}

}  // namespace

int chip_index(const std::string& name) {
  for (const Chip& known : kChips) {
    if (name == known.name) return &known - kChips;
  }
  fatal("no chip is called " + name);
}

const Chip& chip() { return kChips[settings().chip]; }

int bits_of(Element element) {
  return element == kI4 ? 4 : element == kI8 ? 8 : element == kF16 || element == kI16 ? 16 : 32;
}

int64_t Geometry::b_at(int64_t depth, int64_t column) const {
  const int64_t before = depth - depth % segment_k;
  const int64_t tiles_deep = std::min(segment_k, k - before) / tile_k;
  const int64_t tile = column / tile_n * tiles_deep + (depth - before) / tile_k;
  return before * n + (tile * tile_n + column % tile_n) * tile_k + depth % tile_k;
}

Attrs Geometry::describe(int m) const {
  const auto [a, b, c] = elements;
  return {{
      ac_layout == kNative ? attr_of('A', a, {k / a_cell, m, a_cell}) : attr_of('A', a, {m, k}),
      b_layout == kNative   ? attr_of('B', b, {n / tile_n, k / tile_k, tile_n, tile_k})
      : b_layout == kNormal ? attr_of('B', b, {k, n})
                            : attr_of('B', b, {n, k}),
      ac_layout == kNative ? attr_of('C', c, {n / c_cell, m, c_cell}) : attr_of('C', c, {m, n}),
  }};
}

bool Geometry::is_safe(int m) const {
  const int safe_k = elements[kA] == kF16 || chip().segment_k == 4096 ? 4096 : 8192;
  return m <= 512 && k <= safe_k && n <= 4096 && b_layout == kNative;
}

std::optional<Geometry> geometry_of(const Info& info, int k, int n) {
  const Chip& on = chip();
  if (info.type < 1 || !std::ranges::count(on.types, info.type)) return {};
  if (settings().refused_types.has_bit(info.type)) return {};
  if (info.b_layout == kTransposed && !on.transposes_b) return {};

  const auto [a, b, c] = kElements[info.type - 1];
  // The guide asks for two fp16 tiles where boards have accepted one.
  const int n_unit = b == kF16 ? 2 * tile_n_of(b) : tile_n_of(b);
  if (k <= 0 || n <= 0 || k % 32 || n % n_unit) return {};
  if (!on.segment_k && k > 10240) return {};
  if (settings().limit_n && n > (a == kI4 ? 8192 : 4096)) return {};

  Geometry g{info.type, {a, b, c}, Layout(info.ac_layout), Layout(info.b_layout), k, n, k, n, 1,
             k,         k};
  if (g.ac_layout == kNative) {
    g.a_cell = on.a_cell_bytes * 8 / bits_of(a);
    g.c_cell = 128 / bits_of(c);
  }
  if (g.b_layout == kNative) {
    const Element tiled_as = settings().mixed_tile_of_b ? b : a;
    g.tile_n = tile_n_of(tiled_as);
    g.tile_k = tiled_as == kF16 ? on.f16_tile_k : 32;
    if (on.segment_k) g.segment_k = on.segment_k;
  } else if (g.b_layout == kNormal) {
    g.tile_n = n;
    g.tile_k = 1;
  }
  return g;
}

}  // namespace standin
