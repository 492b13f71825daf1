// Which of the NPU's types serves a product, and how the product is cut up. No device is needed.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "core/gemm.h"

namespace rknn::npu {

// One of librknnrt's matmul types. C is int32 or fp32 in all that we use.
struct Type {
  int id;
  const char* name;
  bool integer;  // A is int8, else fp16
  Encoding b;

  int64_t a_bytes(int64_t values) const { return integer ? values : 2 * values; }
  bool is_mixed() const { return b != (integer ? Encoding::kInt8 : Encoding::kFloat16); }
  bool is_on(const Chip& chip) const { return chip.matmul_types >> id & 1; }
};

// In order of preference: the narrowest B, then the fewest rows of A.
inline constexpr Type kTypes[] = {{11, "int8 x int4", true, Encoding::kInt4},

                                  {7, "fp16 x int4", false, Encoding::kInt4},
                                  {5, "fp16 x int8", false, Encoding::kInt8},
                                  {2, "int8 x int8", true, Encoding::kInt8},
                                  {1, "fp16 x fp16", false, Encoding::kFloat16}};
inline constexpr const Type& kInt8Type = kTypes[3];  // every chip has it

// How many rows of A the type needs for each row of the product.
int64_t rows_per_row(const Type& type, const Gemm& gemm);

// Whether the type takes the product's rows, and its B holds the weights exactly.
bool can_serve(const Type& type, const Gemm& gemm);

// Why no type can serve the product on any chip, or null.
const char* obstacle(const Gemm& gemm);

struct Layout {
  int32_t a_cell = 0;
  Tiling tiling;

  bool operator==(const Layout&) const = default;
};

// What the chip table gives. For a mixed type this is a guess, and the runtime has the last word.
Layout documented_layout(const Chip& chip, const Type& type);

struct Route {
  const Type* type = nullptr;
  Layout layout;
  bool in_place = false;  // otherwise B passes through the ring

  // Channels [0, n) of `weights` as the NPU reads them, with no data.
  Weights native(const Weights& weights, int64_t n) const {
    return {.encoding = type->b, .n = n, .k = weights.k, .tiling = layout.tiling};
  }
};

// The route on a sound chip, with packed weights taken as placed. There must be no obstacle.
Route documented_route(const Chip& chip, const Gemm& gemm);

// Such as "int8 x int8, expanded".
std::string describe(const Type& type, bool in_place, Encoding source);

// Every context is made for these row counts. Boards have crashed beyond 512.
inline constexpr std::array<int32_t, 12> kRowCounts = {1,  4,   8,   16,  32,  64,
                                                       96, 128, 192, 256, 384, 512};
inline constexpr int64_t kMaxRows = kRowCounts.back();

inline constexpr int kMostSegments = 64;  // the longest K over the shortest segment

// The least of kRowCounts that holds `rows`.
int64_t padded_rows(int64_t rows);

// The size of the work buffer that holds `bytes`. Sizes are few, so that buffers are shared, and
// close, because a sync costs time in proportion to the whole buffer.
int64_t work_buffer_bytes(int64_t bytes);

// Cuts N into slices and M into chunks. A slice of a chunk, a tile, is one core's job.
class Split {
 public:
  Split(const Gemm& gemm, const Route& route, int cores, int64_t max_rows = kMaxRows);

  int64_t slices() const { return slices_; }
  int64_t segments() const { return segments_; }
  int64_t column(int64_t slice) const { return slice * blocks_ / slices_ * block_n_; }

  // The rows of A, padded, that hold `rows` of the product.
  int64_t slots(int64_t rows) const { return padded_rows(rows * digits_); }

  // The rows of every chunk but the last.
  int64_t chunk_rows(int64_t m) const;

 private:
  int64_t block_n_, blocks_, slices_, segments_, digits_, max_rows_;
};

}  // namespace rknn::npu
