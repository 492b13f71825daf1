// Runs a program of products and fused operators that torch_rknn/compile/program.py wrote.
//
//   program     = instruction*
//   instruction = opcode, mode, operand*          the opcode fixes the number of operands
//   operand     = 0                               absent
//               | rank, element, base, byte offset, (size, stride) * rank
//
// The program is the same on every call. What changes (addresses, dynamic sizes, scalars) is in the
// table, and a negative word stands for table[~word]. A base of 0 is the table itself, for scalars.
#pragma once

#include <cstdint>
#include <span>

namespace rknn::fused {

// Trusts the program, and checks only what lies in memory: packed headers and cache positions.
void replay(std::span<const int64_t> program, const int64_t* table);

}  // namespace rknn::fused
