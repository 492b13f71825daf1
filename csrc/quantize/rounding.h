// Rounds weights to integers, for *.isa.cpp files. A lane is a channel and no operation is fused,
// so each channel meets the same arithmetic at every vector width.
#pragma once

#include "core/format.h"
#include "core/simd.h"

namespace rknn {
namespace {

RKNN_INLINE F32 round_within(F32 value, float low, float high) {
  return to_float(round_to_int(min(max(value, splat(low)), splat(high))));
}

// One group's rows of the matrix that weights.h describes.
struct Feedback {
  const float* rows;
  int64_t padded_k;
  int64_t start;  // the group's first k

  float within_group(int k, int j) const { return rows[k * padded_k + start + j]; }
};

// kGroupK weights of kLanes channels, as step * code.
struct Group {
  F32 codes[kGroupK];
  F32 step;
};

// Adds what the errors of the groups already rounded ask of this one.
inline void carry_errors(const Feedback& feedback, const F32* errors, F32* targets) {
  constexpr int kTile = 8;
  for (int k = 0; k < kGroupK; k += kTile) {
    const float* rows = feedback.rows + k * feedback.padded_k;
    F32 sums[kTile] = {};
    for (int64_t j = feedback.start + kGroupK; j < feedback.padded_k; ++j) {
      unroll<kTile>([&](int i) RKNN_INLINE_LAMBDA {
        sums[i] += errors[j] * rows[i * feedback.padded_k + j];
      });
    }
    unroll<kTile>([&](int i) RKNN_INLINE_LAMBDA { targets[k + i] += sums[i]; });
  }
}

// Fills in the codes for the group's step, and returns the squared error.
template <int kLow, int kHigh>
F32 round_nearest(const F32* weights, Group& group) {
  const F32 step = group.step, inverse = 1.0f / step;
  F32 losses[4] = {};
  for (int k = 0; k < kGroupK; k += 4) {
    unroll<4>([&](int i) RKNN_INLINE_LAMBDA {
      const F32 code = round_within(weights[k + i] * inverse, kLow, kHigh);
      const F32 error = weights[k + i] - step * code;
      group.codes[k + i] = code;
      losses[i] += error * error;
    });
  }
  return (losses[0] + losses[1]) + (losses[2] + losses[3]);
}

// The same, with each error passed on within the group. The loss is that of the layer's output.
template <int kLow, int kHigh>
F32 round_with_feedback(const F32* weights, const F32* targets, const Feedback& feedback,
                        Group& group) {
  const F32 step = group.step, inverse = 1.0f / step;
  F32 moved[kGroupK], loss = {};
  std::memcpy(moved, targets, sizeof moved);
  for (int k = kGroupK - 1; k >= 0; --k) {
    group.codes[k] = round_within(moved[k] * inverse, kLow, kHigh);
    const F32 rounded = step * group.codes[k];
    const F32 missed = moved[k] - rounded, error = weights[k] - rounded;
    loss += missed * missed * feedback.within_group(k, k);
    for (int later = 0; later < k; ++later) moved[later] += error * feedback.within_group(later, k);
  }
  return loss;
}

// Keeps the best of the steps near the one that takes the largest target to -8, the longer end of
// a nibble's range. `round(group)` fills in the codes and returns their loss.
template <class Round>
RKNN_INLINE void search_steps(const F32* targets, Group& group, Round round) {
  F32 lowest = {}, highest = {};
  for (int k = 0; k < kGroupK; ++k) {
    lowest = min(lowest, targets[k]);
    highest = max(highest, targets[k]);
  }
  const F32 sign = highest > -lowest ? splat(-1.0f) : splat(1.0f);
  const F32 centre = round_within(max(highest, -lowest) * 0.125f, 2, kMaxStep - 2);
  F32 best_step = sign, best_loss = splat(__builtin_inff());
  for (int offset = -1; offset <= 2; ++offset) {
    group.step = sign * (centre + float(offset));
    const F32 loss = round(group);
    best_step = loss < best_loss ? group.step : best_step;
    best_loss = min(best_loss, loss);
  }
  group.step = best_step;
}

// Rounds the group at `start` of one panel, [padded k] vectors, and leaves its errors in its place.
template <bool kStepped>
void round_group(F32* panel, int64_t start, const float* feedback_matrix, int64_t padded_k,
                 Group& group) {
  constexpr int kLow = kStepped ? -8 : -127, kHigh = kStepped ? 7 : 127;
  F32* weights = panel + start;
  const auto choose = [&](const F32* targets, auto round) RKNN_INLINE_LAMBDA {
    group.step = splat(1.0f);
    if constexpr (kStepped) search_steps(targets, group, round);
    round(group);
  };
  if (!feedback_matrix) {
    return choose(weights,
                  [&](Group& tried) { return round_nearest<kLow, kHigh>(weights, tried); });
  }
  const Feedback feedback{feedback_matrix + start * padded_k, padded_k, start};
  F32 targets[kGroupK];
  std::memcpy(targets, weights, sizeof targets);
  carry_errors(feedback, panel, targets);
  choose(targets, [&](Group& tried) {
    return round_with_feedback<kLow, kHigh>(weights, targets, feedback, tried);
  });
  for (int k = 0; k < kGroupK; ++k) weights[k] -= group.step * group.codes[k];
}

}  // namespace
}  // namespace rknn
