// Fills one instruction set's table of kernels.
#include "cpu/kernels.h"

#include "core/stages.h"
#include "cpu/panels.h"
#include "cpu/tiles.h"

#if RKNN_NEON
#include "cpu/neon.h"
#elif RKNN_AVX512 || RKNN_AVX2
#include "cpu/x86.h"
#else
#include "cpu/portable.h"
#endif

namespace rknn::cpu {
namespace {

template <class Source>
void offset_groups(const int8_t* input, int64_t groups, int64_t rows, int32_t* offsets) {
  for (int64_t i = 0; i < groups * rows; i += rows) {
    offsets[i] = Source::group_offset(input + i * kGroupK);
  }
}

void join_digits(uint32_t* sums, int64_t stride, int64_t columns) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    F32 total{};
    for (int digit = kDigits; digit-- > 0;) {
      total = total * (1 / kDigitBase) + to_float(load<I32>(sums + digit * stride + column));
    }
    store(sums + column, total);
  }
}

template <class Source, Shape kShape>
Kernel lane_kernel() {
  Kernel kernel{Source::kInput, kShape.rows, kShape.max_rows, Source::kWeightOffset};
  if constexpr (Source::kOffsetsGroups) kernel.offset_groups = offset_groups<Source>;
  unroll<kShape.rows>([&](auto i) { kernel.run[i] = lane_tile<Source, i + 1, kShape.sums>; });
  return kernel;
}

template <class Math, class Stored, Shape kShape>
Kernel dot_kernel() {
  Kernel kernel{Math::kInput, kShape.rows, kShape.max_rows, Math::kWeightOffset};
  unroll<kShape.rows>([&](auto i) { kernel.run[i] = dot_tile<Math, Stored, i + 1, kShape.sums>; });
  return kernel;
}

}  // namespace

template <Isa>
const Kernels& Kernels::of() {
  static const Kernels kernels{
      .integer = {.panel = lane_kernel<PanelSource<PanelMath>, kIntegerPanel>(),
                  .int8 = {dot_kernel<DirectMath, int8_t, kIntegerDirect>(),
                           panel_from_channels<PanelMath, int8_t>},
                  .float16 = {},
                  .stepped = {lane_kernel<IntegerStepped, kIntegerStepped>(),
                              panel_from_stepped<PanelMath>},
                  .build_panels_from_columns = panels_from_columns<PanelMath>},
      .floating = {.panel = lane_kernel<PanelSource<FloatMath>, kFloatPanel>(),
                   .int8 = {dot_kernel<FloatMath, int8_t, kFloatDirect>(),
                            panel_from_channels<FloatMath, int8_t>},
                   .float16 = {dot_kernel<FloatMath, Half, kFloatDirect>(),
                               panel_from_channels<FloatMath, Half>},
                   .stepped = {{}, panel_from_stepped<FloatMath>},
                   .build_panels_from_columns = panels_from_columns<FloatMath>},
      .panel_bytes = kPanelBytes,
      .stream_bytes = kStreamBytes,
      .streams_one_row = kStreamsOneRow,

      .join_digits = cpu::join_digits,
      .scale_panel = cpu::scale_panel,
      .widen_int4 = cpu::widen_int4,
      .expand_stepped = expand_stepped_block,
  };
  return kernels;
}
template const Kernels& Kernels::of<kIsa>();

}  // namespace rknn::cpu
