// Settings and reports, which Python reaches through ctypes (torch_rknn/_native.py). They stay out
// of torch.ops because they take no tensors and must never be traced.
#pragma once

#include <exception>
#include <string>

namespace rknn::binding {

// Returns the JSON text from `body`, or "!" and the message of what it threw. The pointer is valid
// until this thread's next call.
template <class Body>
const char* answer(Body body) {
  thread_local std::string text;
  try {
    text = body();
  } catch (const std::exception& error) {
    text = std::string("!") + error.what();
  }
  return text.c_str();
}

}  // namespace rknn::binding

// Defines a call that Python makes as `control("name", argument)`.
#define RKNN_CONTROL(name)                                                                    \
  static std::string control_##name(const std::string& argument);                             \
  extern "C" [[gnu::visibility("default")]] const char* torch_rknn_##name(const char* text) { \
    return ::rknn::binding::answer([&] { return control_##name(text); });                     \
  }                                                                                           \
  static std::string control_##name([[maybe_unused]] const std::string& argument)
