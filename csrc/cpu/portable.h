// The kernel set that needs nothing of the CPU.
#pragma once

#include "cpu/math.h"

namespace rknn::cpu {
namespace {

using PanelMath = WideMath;
using DirectMath = WideMath;
using IntegerStepped = PanelSource<WideMath>;  // unused: with no rows, nibbles go through panels
constexpr Shape kIntegerPanel{4, 8}, kIntegerDirect{2, 8, 4}, kIntegerStepped{0, 0, 0};
constexpr Shape kFloatPanel{4, 8}, kFloatDirect{1, 4, 1};
constexpr int64_t kPanelBytes = 16 << 10, kStreamBytes = 16 << 10;

}  // namespace
}  // namespace rknn::cpu
