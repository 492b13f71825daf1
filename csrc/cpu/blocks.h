// Finds blocks of 32 channels in stored weights, and copies those that a kernel cannot read in
// place.
#pragma once

#include "core/scratch.h"
#include "cpu/kernels.h"

namespace rknn::cpu {

// The end of the stretch of K around `depth` that one Block can describe.
int64_t stretch_end(const Weights& weights, int64_t depth);

// Where the block at `column` lies from `depth` on. Plain weights are [N, K], and end raggedly.
Block locate(const Weights& weights, int64_t column, int64_t depth);

// `groups` groups of that block, as int8, fp16 or stepped weights that can all be read.
Block readable(const Kernels& kernels, const Weights& weights, int64_t column, int64_t depth,
               int64_t groups, Scratch& spare);

}  // namespace rknn::cpu
