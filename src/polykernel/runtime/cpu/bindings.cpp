// The Python module. Kernels trust their arguments: the planners have checked them.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "runtime/cpu/dispatch.h"
#include "runtime/cpu/pages.h"
#include "runtime/cpu/threads.h"

namespace nb = nanobind;

namespace polykernel {
namespace {

InstructionSet selected = usable_instruction_sets().front();
nb::handle get_thread_count;  // never released: it must outlive the interpreter's shutdown

// Enumerations cross as plain integers.
template <class T>
using Plain = std::conditional_t<std::is_enum_v<T>, int, T>;

template <class... Parameters>
void define_kernel(nb::module_& module, const char* name, void (*Kernels::*kernel)(Parameters...)) {
  module.def(name, [kernel](Plain<Parameters>... arguments) {
    (selected.kernels->*kernel)(static_cast<Parameters>(arguments)...);
  });
}

nb::list instruction_set_names() {
  nb::list names;
  for (const InstructionSet& set : usable_instruction_sets()) names.append(set.name);
  return names;
}

void select(const char* name) {
  for (const InstructionSet& set : usable_instruction_sets()) {
    if (std::strcmp(set.name, name) == 0) {
      selected = set;
      return;
    }
  }
  throw nb::value_error("not an instruction set that this CPU has");
}

bool is_amd() {
#ifdef POLYKERNEL_X86_64
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

bool share_threads(const char* library, nb::callable thread_count) {
  get_thread_count = thread_count.release();
  return use_openmp_of(library);
}

}  // namespace

void run_large_work(Index max_parts, Index count, RangeFunction function, const void* context) {
  const int threads = get_thread_count.is_valid() ? nb::cast<int>(get_thread_count()) : 1;
  nb::gil_scoped_release unlocked;
  run_on_team(threads, static_cast<int>(std::min<Index>(threads, max_parts)), count, function, context);
}

}  // namespace polykernel

NB_MODULE(_kernels, module) {
  using namespace polykernel;
  module.def("instruction_sets", instruction_set_names);
  module.def("select", polykernel::select);
  module.def("selected", [] { return selected.name; });
  module.def("is_amd", is_amd);
  module.def("share_threads", share_threads);
  module.def("prefer_huge_pages", prefer_huge_pages);
#define POLYKERNEL_DEFINE(name) define_kernel(module, #name, &Kernels::name);
  POLYKERNEL_FOR_EACH_KERNEL(POLYKERNEL_DEFINE)
}
