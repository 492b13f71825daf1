// The entry to the compile backend's programs. It takes addresses, so it stays out of torch.ops:
// boxing a step's several hundred tensors would cost more than its norms and rotations together.
#include "fused/replay.h"

#include "binding/control.h"

// Returns an empty string, or "!" and what went wrong.
extern "C" [[gnu::visibility("default")]] const char* torch_rknn_replay(const int64_t* program,
                                                                        size_t words,
                                                                        const int64_t* table) {
  return rknn::binding::answer([&] {
    rknn::fused::replay({program, words}, table);
    return "";
  });
}
