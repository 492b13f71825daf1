#include "core/format.h"

#include <algorithm>
#include <cstring>

namespace rknn {
namespace {

// Byte offsets; a section is absent when the next one starts at the same place.
struct Sections {
  int64_t input_scales, channel_scales, column_sums, steps, payload, end;
};

Weights shape_of(const Header& header) {
  return {.encoding = header.encoding, .n = header.n, .k = header.k, .tiling = header.tiling};
}

void check_header(const Header& header) {
  RKNN_CHECK(std::memcmp(header.magic, Header{}.magic, sizeof header.magic) == 0,
             "expected a tensor packed by torch_rknn, got one without its header");
  RKNN_CHECK(header.version == kFormatVersion, "the packed tensor has format version ",
             header.version, ", but this torch_rknn reads version ", kFormatVersion,
             header.version > kFormatVersion ? ": upgrade torch_rknn" : "");
  RKNN_CHECK(header.encoding <= Encoding::kStepped4 && header.flags < 2 * Header::kWasUnsigned,
             "the packed tensor has unknown encoding ", int(header.encoding), " or flags ",
             int(header.flags));
  constexpr int32_t kMaxSize = 1 << 30;  // keeps every byte count inside int64
  RKNN_CHECK(header.n >= 0 && header.n <= kMaxSize && header.k >= 0 && header.k <= kMaxSize,
             "expected N and K from 0 to ", kMaxSize, ", got N = ", header.n,
             " and K = ", header.k);
  const auto made_for = [&](const Chip& chip) {
    return packed_tiling(chip, header.encoding) == header.tiling;
  };
  RKNN_CHECK(std::ranges::any_of(chips(), made_for), "the packed tensor has tiles of ",
             header.tiling.n, " x ", header.tiling.k, " in segments of ", header.tiling.segment_k,
             ", which no known chip uses");
  const int32_t block = header.rotation;
  RKNN_CHECK(block == 0 || (block >= kGroupK && block <= kMaxRotation && !(block & (block - 1)) &&
                            shape_of(header).padded_k() % block == 0),
             "expected a rotation block that is a power of two from ", kGroupK, " to ",
             kMaxRotation, " and divides padded K, got ", block, " for K = ", header.k);
}

Sections sections_of(const Header& header) {
  check_header(header);
  const Weights shape = shape_of(header);
  const int64_t n = shape.padded_n(), k = shape.padded_k();
  int64_t offset = sizeof(Header);
  const auto place = [&](bool present, int64_t bytes) {
    const int64_t start = offset;
    if (present) offset += round_up(bytes, 64);
    return start;
  };
  return {place(header.flags & Header::kInputScales, 4 * k),
          place(header.flags & Header::kChannelScales, 4 * n),
          place(header.flags & Header::kColumnSums, 4 * n),
          place(header.encoding == Encoding::kStepped4, n * k / kGroupK),
          place(true, shape.bytes_of(n * k)),
          offset};
}

Packed view(const Header& header, const Sections& at, uint8_t* base) {
  const auto section = [&](int64_t start, int64_t next) {
    return start < next ? base + start : nullptr;
  };
  Packed packed{header,
                shape_of(header),
                reinterpret_cast<float*>(section(at.input_scales, at.channel_scales)),
                reinterpret_cast<float*>(section(at.channel_scales, at.column_sums)),
                reinterpret_cast<int32_t*>(section(at.column_sums, at.steps)),
                reinterpret_cast<int8_t*>(section(at.steps, at.payload)),
                base + at.payload};
  packed.weights.data = packed.payload;
  packed.weights.steps = packed.steps;
  return packed;
}

}  // namespace

int64_t packed_bytes(const Header& header) { return sections_of(header).end; }

Packed create_packed(const Header& header, void* buffer) {
  const Sections sections = sections_of(header);
  std::memset(buffer, 0, sections.end);
  std::memcpy(buffer, &header, sizeof header);
  return view(header, sections, static_cast<uint8_t*>(buffer));
}

Packed open_packed(const void* buffer, int64_t bytes) {
  RKNN_CHECK(bytes >= int64_t{sizeof(Header)}, "the packed tensor is truncated: expected at least ",
             sizeof(Header), " bytes, got ", bytes);
  RKNN_CHECK(reinterpret_cast<uintptr_t>(buffer) % 4 == 0,
             "expected a packed tensor aligned to 4 bytes: clone it");
  Header header;
  std::memcpy(&header, buffer, sizeof header);
  const Sections sections = sections_of(header);
  RKNN_CHECK(bytes == sections.end, "the packed tensor is truncated or inconsistent: expected ",
             sections.end, " bytes for N = ", header.n, " and K = ", header.k, ", got ", bytes);
  return view(header, sections, static_cast<uint8_t*>(const_cast<void*>(buffer)));
}

}  // namespace rknn
