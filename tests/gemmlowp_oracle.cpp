// gemmlowp's own fixed-point output stage, for tests/test_qmatmul.py to call through ctypes.
#include <fixedpoint/fixedpoint.h>

#include <algorithm>
#include <cstdint>

extern "C" void rescale(int32_t* sums, const int32_t* multipliers, const int32_t* shifts,
                        int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const int32_t shifted = gemmlowp::ShiftLeft(sums[i], std::max(shifts[i], 0));
    const int32_t high = gemmlowp::SaturatingRoundingDoublingHighMul(shifted, multipliers[i]);
    sums[i] = gemmlowp::RoundingDivideByPOT(high, std::max(-shifts[i], 0));
  }
}
