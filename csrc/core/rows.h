// Moves single channels into and out of a packed buffer.
#pragma once

#include <cstdint>

#include "core/format.h"

namespace rknn {

// `values` has padded-K entries: Half for kFloat16, else int8 (-8..7 for the 4-bit encodings).
// `steps` has one entry per group, and matters only for kStepped4.
void write_channel(const Packed& packed, int64_t channel, const void* values, const int8_t* steps);
void read_channel(const Weights& weights, int64_t channel, void* values, int8_t* steps);

// Writes `source` again with another tiling, to a separate buffer of the same size.
void retile(const Packed& source, Tiling tiling, void* buffer);

}  // namespace rknn
