// Which kernel set runs. Each *.isa.cpp is compiled once per set and exports one table:
//
//   struct Norms { void (*rms)(...); template <Isa> static const Norms& of(); };   // header
//   template <Isa> const Norms& Norms::of() { ... }                                // .isa.cpp
//   template const Norms& Norms::of<kIsa>();
//   active<Norms>().rms(...);                                                      // caller
#pragma once

#include <string_view>
#include <vector>

namespace rknn {

enum class Isa { kPortable, kAvx2, kAvx512Vnni, kNeon, kNeonDot };

const char* isa_name(Isa isa);

// The sets that this CPU can run, slowest first.
std::vector<Isa> supported_isas();

// The set that TORCH_RKNN_ISA names, or else the fastest.
Isa active_isa();

// Throws if this CPU cannot run the set. No product may be running.
void select_isa(std::string_view name);

template <class Table>
const Table& active() {
  switch (active_isa()) {
#if defined(__x86_64__)
    case Isa::kAvx2:
      return Table::template of<Isa::kAvx2>();
    case Isa::kAvx512Vnni:
      return Table::template of<Isa::kAvx512Vnni>();
#elif defined(__aarch64__)
    case Isa::kNeon:
      return Table::template of<Isa::kNeon>();
    case Isa::kNeonDot:
      return Table::template of<Isa::kNeonDot>();
#endif
    default:
      return Table::template of<Isa::kPortable>();
  }
}

}  // namespace rknn
