// Cuts attention into tasks. The cuts depend only on the shapes and the mask, so results do not
// depend on the thread count.
#include <cstring>

#include "core/scratch.h"
#include "core/threads.h"
#include "fused/kernels.h"

namespace rknn::fused {
namespace {

// Multiply-adds that a worker claims at once.
constexpr int64_t kGrain = 16384;

Visible visible_in_bools(const char* mask, int64_t keys) {
  const auto* first = static_cast<const char*>(std::memchr(mask, 1, keys));
  if (!first) return {0, 0, true};
  const auto* last = static_cast<const char*>(memrchr(mask, 1, keys));
  return {first - mask, last - mask + 1, !std::memchr(first, 0, last - first)};
}

// Minus infinity hides a key. So does the lowest float, unless the row holds nothing higher: then
// its keys share the weight evenly. Both are told by their bits, which grow with the magnitude.
template <class Bits>
Visible visible_in_floats(const Bits* mask, int64_t keys, Bits minus_infinity, Bits hidden_from) {
  const auto hidden = [&](Bits bits) { return bits >= hidden_from && bits <= minus_infinity; };
  int64_t begin = 0, end = keys;
  while (begin < end && hidden(mask[begin])) ++begin;
  if (begin == end) return {0, keys, false};
  while (hidden(mask[end - 1])) --end;
  return {begin, end, std::all_of(mask + begin, mask + end, [](Bits bits) { return bits == 0; })};
}

// The span of keys that any query can see.
Visible visible_to_any(const Attention& attention) {
  const Operand& mask = attention.mask;
  const auto distinct = [&](int d) { return mask.rank && mask.strides[d] ? mask.sizes[d] : 1; };
  Visible all{attention.key.sizes[2], 0, false};
  for (int64_t batch = 0; batch < distinct(0); ++batch) {
    for (int64_t head = 0; head < distinct(1); ++head) {
      for (int64_t query = 0; query < attention.query.sizes[2]; ++query) {
        const Visible one = visible_keys(attention, batch, head, query);
        if (one.begin < one.end)
          all = {std::min(all.begin, one.begin), std::max(all.end, one.end), false};
      }
    }
  }
  return all;
}

HeadGroup head_group(const Attention& attention, int64_t index) {
  return {attention, index / attention.key.sizes[1], index % attention.key.sizes[1]};
}

void attend_by_rows(const Attention& attention, const AttentionKernels& kernels, int64_t groups) {
  const int64_t rows = attention.rows(), blocks = ceil_div(rows, kernels.block_rows);
  parallel_for(groups * blocks, 1, [&](int64_t task, int64_t) {
    // The last rows of a causal block see the most keys, so they go first.
    const int64_t first = (blocks - 1 - task % blocks) * kernels.block_rows;
    kernels.attend_block(head_group(attention, task / blocks), first,
                         std::min(kernels.block_rows, rows - first));
  });
}

void attend_by_keys(const Attention& attention, const AttentionKernels& kernels, int64_t groups) {
  const Visible span = visible_to_any(attention);
  const int64_t keys = std::max<int64_t>(span.end - span.begin, 0);
  // An even number of equal chunks, as an odd number of key heads would leave a worker waiting.
  const int64_t parts = keys > kChunkKeys / 4 ? round_up(ceil_div(keys, kChunkKeys), 2) : 1;
  const int64_t length = std::max<int64_t>(round_up(ceil_div(keys, parts), 16), 16);
  const int64_t chunks = ceil_div(keys, length);
  const int64_t floats = attention.rows() * partial_floats(attention.value.width());
  thread_local Scratch scratch;
  float* partials = scratch.get<float>(groups * chunks * floats);
  const int64_t work = length * attention.rows() * attention.key.width();
  parallel_for(groups * chunks, ceil_div(kGrain, work + 1), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = span.begin + task % chunks * length;
      kernels.attend_chunk(head_group(attention, task / chunks), first,
                           std::min(length, span.end - first), partials + task * floats);
    }
  });
  for (int64_t group = 0; group < groups; ++group)
    kernels.merge_chunks(head_group(attention, group), partials + group * chunks * floats, chunks);
}

}  // namespace

Visible visible_keys(const Attention& attention, int64_t batch, int64_t head, int64_t query) {
  const int64_t keys = attention.key.sizes[2];
  if (!attention.mask.rank) return {0, attention.causal ? std::min(query + 1, keys) : keys, true};
  const Line mask = attention.mask.line(batch, head, query);
  if (mask.stride != 1 || keys == 0) return {0, keys, false};
  switch (mask.element) {
    case Element::kBool:
      return visible_in_bools(mask.data, keys);
    case Element::kFloat32:
      return visible_in_floats<uint32_t>(&mask.at<uint32_t>(0), keys, 0xff800000, 0xff7fffff);
    case Element::kBFloat16:
      return visible_in_floats<uint16_t>(&mask.at<uint16_t>(0), keys, 0xff80, 0xff7f);
    default:  // a score can outweigh the lowest fp16
      return visible_in_floats<uint16_t>(&mask.at<uint16_t>(0), keys, 0xfc00, 0xfc00);
  }
}

void attend(const Attention& attention) {
  // Tracing can leave these lengths as unrelated symbols.
  const int64_t keys = attention.key.sizes[2];
  RKNN_CHECK(attention.value.sizes[2] == keys, "expected ", keys, " values, one for each key, got ",
             attention.value.sizes[2]);
  if (attention.out.rows() == 0) return;
  const int64_t groups = attention.key.sizes[0] * attention.key.sizes[1];
  const auto schedule = attention.rows() <= kFewRows ? attend_by_keys : attend_by_rows;
  schedule(attention, active<AttentionKernels>(), groups);
}

}  // namespace rknn::fused
