// The NPU engine's settings and reports, for torch_rknn/npu.py. Arguments are words.
#include <iomanip>
#include <sstream>

#include "binding/control.h"
#include "core/rows.h"
#include "npu/engine.h"

namespace rknn::binding {
namespace {

class Words {
 public:
  explicit Words(const std::string& text) : stream_(text) {}

  template <class T>
  T next() {
    T value{};
    stream_ >> value;
    return value;
  }
  void* address() { return reinterpret_cast<void*>(next<uintptr_t>()); }
  Packed packed() {
    const void* data = address();
    return open_packed(data, next<int64_t>());
  }

 private:
  std::istringstream stream_;
};

// JSON text. Lists stand for records, in the order of the fields in Python.
struct Json {
  Json(bool value) : text(value ? "true" : "false") {}
  Json(int64_t value) : text(std::to_string(value)) {}
  Json(int value) : Json(int64_t{value}) {}
  Json(double value) : text((std::ostringstream() << value).str()) {}
  Json(const char* value) : Json(std::string(value ? value : "")) {}
  Json(const std::string& value) {
    std::string printable = value;
    for (char& letter : printable) letter = uint8_t(letter) < ' ' ? ' ' : letter;
    text = (std::ostringstream() << std::quoted(printable)).str();
  }
  Json(const std::vector<Json>& items) : text("[") {
    for (const Json& item : items) text += (&item == items.data() ? "" : ",") + item.text;
    text += ']';
  }

  std::string text;
};

template <class... Fields>
Json record(const Fields&... fields) {
  return std::vector<Json>{Json(fields)...};
}

template <class Items, class Convert>
Json list_of(const Items& items, Convert convert) {
  std::vector<Json> list;
  for (const auto& item : items) list.push_back(convert(item));
  return list;
}

std::string route_name(const npu::Type* type, bool in_place, Encoding source) {
  return type ? npu::describe(*type, in_place, source) : "";
}

Tiling neutral_tiling(const Packed& packed) {
  return packed_tiling(neutral_chip(), packed.weights.encoding);
}

}  // namespace

RKNN_CONTROL(npu_place) {
  const Packed packed = Words(argument).packed();
  const bool placed = npu::is_placed(packed.payload);
  return std::to_string(placed ? 0 : reinterpret_cast<uintptr_t>(npu::place(packed)));
}

RKNN_CONTROL(npu_release) {
  npu::release(Words(argument).address());
  return "null";
}

RKNN_CONTROL(npu_is_neutral) {
  const Packed packed = Words(argument).packed();
  return Json(packed.weights.tiling == neutral_tiling(packed) && !npu::is_placed(packed.payload))
      .text;
}

RKNN_CONTROL(npu_copy_neutral) {
  Words words(argument);
  const Packed packed = words.packed();
  retile(packed, neutral_tiling(packed), words.address());
  return "null";
}

// Takes lines of name=value, and returns the settings from before them.
RKNN_CONTROL(npu_configure) {
  const npu::Settings before = npu::settings();
  npu::Settings after = before;
  std::istringstream lines(argument);
  for (std::string name, value; std::getline(lines, name, '=');) {
    std::getline(lines, value);
    after.set(name, value);
  }
  if (!argument.empty()) npu::configure(after);
  return record(npu::Settings::kDeviceNames[before.device], int(before.cores), before.first_domain,
                before.min_rows)
      .text;
}

RKNN_CONTROL(npu_reset) {
  npu::reset();
  return "null";
}

RKNN_CONTROL(npu_plan) {
  Words words(argument);
  Gemm gemm;
  gemm.m = words.next<int64_t>();
  gemm.weights.k = words.next<int64_t>();
  gemm.weights.n = words.next<int64_t>();
  gemm.prologue.quantize = words.next<bool>();
  gemm.weights.encoding = Encoding(words.next<int>());
  if (words.next<bool>())
    gemm.weights.tiling = packed_tiling(neutral_chip(), gemm.weights.encoding);
  const float scale = 1;
  if (words.next<bool>()) gemm.groups.scales = &scale;
  gemm.prologue.rotation = words.next<bool>() ? kGroupK : 0;
  const auto chip = words.next<std::string>();

  const auto [verdict, route, terms, times] =
      chip.empty() ? npu::forecast(gemm) : npu::Chooser().forecast({find_chip(chip)}, gemm, {});
  const Weights b = route.type ? route.native(gemm.weights, gemm.weights.n) : gemm.weights;
  return record(verdict.npu, verdict.reason,
                route_name(route.type, route.in_place, gemm.weights.encoding),
                record(route.type ? terms.padded_rows : gemm.m, b.padded_k(), b.padded_n()),
                times.cpu, times.npu,
                record(terms.runs, terms.arithmetic, terms.caches, terms.stages, terms.staging))
      .text;
}

RKNN_CONTROL(npu_report) {
  const npu::Report report = npu::report();
  const Json entries = list_of(report.tally, [](const auto& entry) {
    const auto& [key, count] = entry;
    return record(key.type ? "npu" : "cpu", route_name(key.type, key.in_place, key.encoding),
                  key.reason, key.k, key.n, count.min_rows, count.max_rows, count.calls);
  });
  return record(entries, list_of(report.domains, [](int id) { return Json(id); }),
                report.chip ? report.chip->name : "", report.cores, report.unavailable,
                report.npu_calls, report.cpu_calls, report.contexts, report.buffers,
                report.resident_bytes)
      .text;
}

RKNN_CONTROL(npu_clear_report) {
  npu::clear_report();
  return "null";
}

RKNN_CONTROL(npu_diagnose) {
  const npu::Diagnosis found = npu::diagnose();
  const npu::Board& board = found.board;
  return record(board.chip ? board.chip->name : "", found.cores, found.runtime_path, board.device,
                board.can_open_device(),
                list_of(found.checks, [](const auto& is) { return record(is.first, is.second); }),
                list_of(found.problems, [](const auto& is) { return record(is.cause, is.remedy); }))
      .text;
}

RKNN_CONTROL(npu_versions) {
  const npu::abi::Versions versions = npu::versions();
  return record(versions.runtime, versions.driver).text;
}

RKNN_CONTROL(npu_warning_handler) {
  npu::set_warning_handler(reinterpret_cast<void (*)(const char*)>(Words(argument).address()));
  return "null";
}

}  // namespace rknn::binding
