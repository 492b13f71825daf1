// The NPU's arithmetic, on plain bytes.
#pragma once

#include "hardware.h"

namespace standin {

void multiply(const Geometry& geometry, int m, int core, const uint8_t* a, const uint8_t* b,
              uint8_t* c);

}  // namespace standin
