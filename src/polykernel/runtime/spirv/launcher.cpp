// Modules, what each device's driver has built of them, and the one launch path. toolchain.py compiles this.

// std::shared_ptr reads this hint, which is newer than manylinux_2_28's glibc. Zero is always safe.
extern "C" {
__attribute__((visibility("hidden"))) char __libc_single_threaded = 0;
}

#include "launcher.h"

#include <algorithm>
#include <list>
#include <map>
#include <mutex>
#include <vector>

#include "level_zero.h"
#include "opencl.h"

namespace polykernel {
namespace {

// A kernel on one device, with the limits of a launch there.
struct Placed {
  const Build* build;
  sycl::kernel kernel;
  uint64_t sub_group_size, most_work_items, free_local_bytes;
};

thread_local Error last_error;

}  // namespace
}  // namespace polykernel

struct polykernel_kernel {
  polykernel_module* module;
  std::string name;
  std::vector<uint8_t> sizes;
  bool takes_local;
  std::list<polykernel::Placed> places;
};

// Lists and maps, as their elements never move.
struct polykernel_module {
  std::string spirv, flags;
  std::mutex mutex;
  std::list<polykernel::Build> builds;
  std::map<std::string, polykernel_kernel> kernels;
};

namespace polykernel {
namespace {

// The Unified Runtime beneath SYCL passes on the driver's result, under a prefix of its own.
std::string code_in(const std::string& message) {
  const size_t start = message.find("UR_RESULT_");
  if (start == std::string::npos) return "ZE_RESULT_ERROR_UNKNOWN";
  return message.substr(start, message.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ_", start) - start);
}

template <class Body>
int guarded(const Body& body) {
  try {
    body();
    return 0;
  } catch (const Error& error) {
    last_error = error;
  } catch (const std::exception& error) {
    last_error = {code_in(error.what()), error.what(), ""};
  }
  return 1;
}

const Build& build_on(polykernel_module& module, const sycl::queue& queue) {
  const sycl::context context = queue.get_context();
  const sycl::device device = queue.get_device();
  for (const Build& build : module.builds) {
    if (build.device == device && build.context == context) return build;
  }
  const sycl::backend backend = queue.get_backend();
  if (backend != level_zero::kBackend && backend != opencl::kBackend) {
    throw Error{"ZE_RESULT_ERROR_UNSUPPORTED_FEATURE", "the queue is neither Level Zero's nor OpenCL's", ""};
  }
  const auto build = backend == level_zero::kBackend ? level_zero::build : opencl::build;
  return module.builds.emplace_back(build(context, device, module.spirv, module.flags));
}

const Placed& place(polykernel_kernel& kernel, const sycl::queue& queue) {
  namespace info = sycl::info::kernel_device_specific;
  const std::lock_guard lock(kernel.module->mutex);
  const Build& build = build_on(*kernel.module, queue);
  for (const Placed& placed : kernel.places) {
    if (placed.build == &build) return placed;
  }
  const auto find = queue.get_backend() == level_zero::kBackend ? level_zero::find : opencl::find;
  const auto [found, own_local_bytes] = find(build, kernel.name);
  const uint32_t required = found.get_info<info::compile_sub_group_size>(build.device);
  const uint64_t local_bytes = build.device.get_info<sycl::info::device::local_mem_size>();
  return kernel.places.emplace_back(Placed{
      &build,
      found,
      required ? required : found.get_info<info::max_sub_group_size>(build.device),
      found.get_info<info::work_group_size>(build.device),
      local_bytes - std::min(local_bytes, own_local_bytes),
  });
}

sycl::nd_range<3> range_of(const Placed& placed, const uint64_t grid[3], uint64_t warps) {
  using std::to_string;
  if (warps > placed.most_work_items / placed.sub_group_size) {
    throw Error{"ZE_RESULT_ERROR_INVALID_GROUP_SIZE_DIMENSION",
                to_string(warps) + " warps of " + to_string(placed.sub_group_size) + " exceed the " +
                    to_string(placed.most_work_items) + " work-items that a work-group can have",
                placed.build->log};
  }
  const uint64_t width = warps * placed.sub_group_size;
  uint64_t total = width;
  for (int axis = 0; axis < 3; ++axis) {
    // Level Zero counts work-groups in 32 bits, and SYCL would let the count wrap.
    if (grid[axis] > UINT32_MAX || __builtin_mul_overflow(total, grid[axis], &total)) {
      throw Error{"ZE_RESULT_ERROR_INVALID_GLOBAL_WIDTH_DIMENSION",
                  "a grid must have fewer than 2^32 work-groups along each axis, and 2^64 work-items in all",
                  placed.build->log};
    }
  }
  // SYCL's last dimension is x.
  return {{grid[2], grid[1], grid[0] * width}, {1, 1, width}};
}

void set_argument(sycl::handler& handler, int index, uint8_t size, uint64_t word) {
  switch (size) {
    case 0: return handler.set_arg(index, reinterpret_cast<void*>(word));
    case 1: return handler.set_arg(index, uint8_t(word));
    case 2: return handler.set_arg(index, uint16_t(word));
    case 4: return handler.set_arg(index, uint32_t(word));
    default: return handler.set_arg(index, uint64_t(word));
  }
}

void launch(polykernel_kernel& kernel, sycl::queue& queue, const uint64_t* words) {
  const int count = kernel.sizes.size();
  const uint64_t *grid = words + count, warps = grid[3], local_bytes = grid[4];
  if (std::count(grid, grid + 3, 0)) return;
  const Placed& placed = place(kernel, queue);
  if (local_bytes > placed.free_local_bytes) {
    throw Error{"ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
                std::to_string(local_bytes) + " bytes of local memory exceed the " +
                    std::to_string(placed.free_local_bytes) + " that the device has for it",
                placed.build->log};
  }
  const sycl::nd_range<3> range = range_of(placed, grid, warps);
  queue.submit([&](sycl::handler& handler) {
    for (int index = 0; index < count; ++index) set_argument(handler, index, kernel.sizes[index], words[index]);
    if (kernel.takes_local) {
      // Drivers refuse an empty one.
      handler.set_arg(count, sycl::local_accessor<char>(std::max<uint64_t>(local_bytes, 1), handler));
    }
    handler.parallel_for(range, placed.kernel);
  });
}

}  // namespace
}  // namespace polykernel

using namespace polykernel;

void polykernel_initialize(void* dlopen, void* dlsym) {
  open_library = reinterpret_cast<decltype(open_library)>(dlopen);
  find_symbol = reinterpret_cast<decltype(find_symbol)>(dlsym);
}

int polykernel_module_create(const void* spirv, size_t size, const char* flags, polykernel_module** module) {
  return guarded([&] { *module = new polykernel_module{{static_cast<const char*>(spirv), size}, flags, {}, {}, {}}; });
}

void polykernel_module_destroy(polykernel_module* module) { delete module; }

int polykernel_module_kernel(polykernel_module* module, const char* name, const uint8_t* sizes, size_t count,
                             bool takes_local, polykernel_kernel** kernel) {
  return guarded([&] {
    const std::lock_guard lock(module->mutex);
    const polykernel_kernel described{module, name, {sizes, sizes + count}, takes_local, {}};
    *kernel = &module->kernels.try_emplace(name, described).first->second;
  });
}

int polykernel_kernel_sub_group_size(polykernel_kernel* kernel, void* queue, uint32_t* size) {
  return guarded([&] { *size = place(*kernel, *static_cast<sycl::queue*>(queue)).sub_group_size; });
}

int polykernel_kernel_launch(polykernel_kernel* kernel, void* queue, const uint64_t* words) {
  return guarded([&] { launch(*kernel, *static_cast<sycl::queue*>(queue), words); });
}

bool polykernel_queue_is_cpu(void* queue) { return static_cast<sycl::queue*>(queue)->get_device().is_cpu(); }

const char* polykernel_error_code() { return last_error.code.c_str(); }
const char* polykernel_error_message() { return last_error.message.c_str(); }
const char* polykernel_error_log() { return last_error.log.c_str(); }
