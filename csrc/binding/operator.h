// Defines an operator whose checks also serve its fake (torch_rknn/_fakes.py).
//
// A kernel checks shapes, dtypes and options first. Given meta tensors it then returns an empty
// result of the right dtype, and the fake reaches it as rknn::_check_<name>.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "binding/tensors.h"

namespace rknn::binding {

using OptionalTensor = std::optional<Tensor>;
using Shape = std::vector<int64_t>;
using Library = torch::stable::detail::StableLibrary;

inline void define_checked(Library& library, const std::string& name,
                           const std::string& arguments) {
  for (const char* prefix : {"", "_check_"}) {
    library.def((prefix + name + "(" + arguments + ") -> Tensor").c_str());
  }
}

// What a kernel returns for meta tensors. The sizes after the leading 0 report what it worked out.
inline Tensor checked(DType dtype, Shape findings = {}) {
  findings.insert(findings.begin(), 0);
  return empty(findings, dtype);
}

// Whether `bits`, which is 4, 8 or absent, asks for int4.
inline bool is_int4(std::optional<int64_t> bits, const char* name) {
  RKNN_CHECK(!bits || bits == 4 || bits == 8, "expected ", name, " to be 4 or 8, got ", *bits);
  return bits == 4;
}

}  // namespace rknn::binding
