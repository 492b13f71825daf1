// Opens the operator namespace, lends torch's threads to the core, and selects the kernel set.
#include "binding/control.h"
#include "binding/tensors.h"
#include "core/isa.h"
#include "core/threads.h"

namespace rknn::binding {

STABLE_TORCH_LIBRARY(rknn, m) {
  (void)m;
  set_thread_pool({[] { return int(torch::stable::get_num_threads()); },
                   [](int count, ThreadPool::Task task, const void* context) {
                     torch::stable::parallel_for(0, count, 1,
                                                 [&](int64_t, int64_t) { task(context); });
                   }});
}

RKNN_CONTROL(kernel_sets) {
  std::string names;
  for (Isa isa : supported_isas())
    names += std::string(names.empty() ? "\"" : ", \"") + isa_name(isa) + '"';
  return '[' + names + ']';
}

RKNN_CONTROL(kernel_set) {
  if (!argument.empty()) select_isa(argument);
  return std::string("\"") + isa_name(active_isa()) + '"';
}

}  // namespace rknn::binding
