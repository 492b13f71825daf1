// The chips: which products each computes, and where it expects every element.
#pragma once

#include <optional>
#include <string>

#include "abi.h"

namespace standin {

struct Chip {
  const char* name;
  int cores;
  int types[8];
  int a_cell_bytes;
  int f16_tile_n, f16_tile_k, i8_tile_n;
  int segment_k;  // 0 where B is never cut, and K is limited instead
  bool transposes_b;
};

int chip_index(const std::string& name);
const Chip& chip();

int bits_of(Element element);

// Everything about a product but M. A normal layout is the native one with trivial tiles.
struct Geometry {
  int type;
  Element elements[3];  // by Role
  Layout ac_layout, b_layout;
  int64_t k, n;
  int64_t a_cell, c_cell, tile_n, tile_k, segment_k;

  // Offsets, in elements.
  int64_t a_at(int64_t m, int64_t row, int64_t depth) const {
    return (depth / a_cell * m + row) * a_cell + depth % a_cell;
  }
  int64_t c_at(int64_t m, int64_t row, int64_t column) const {
    return (column / c_cell * m + row) * c_cell + column % c_cell;
  }
  int64_t b_at(int64_t depth, int64_t column) const;

  Attrs describe(int m) const;
  bool is_safe(int m) const;
};

// Nothing if the chip lacks the type or the layout, or if K or N does not suit it.
std::optional<Geometry> geometry_of(const Info& info, int k, int n);

}  // namespace standin
