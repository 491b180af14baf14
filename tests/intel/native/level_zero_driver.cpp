// A Level Zero driver with two GPUs that are really OpenCL's CPU device, for the real loader to load.
// A launch has finished when it returns, so events and barriers have nothing to wait for.
// It is as strict as a GPU's driver about the sizes of arguments, and about which device a kernel is for.
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <CL/cl_ext.h>
#include <level_zero/ze_ddi.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <regex>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr ze_result_t kOk = ZE_RESULT_SUCCESS;
constexpr uint32_t kMostWorkItems = 1024, kLocalBytes = 32 * 1024;

struct {
  cl_device_id device;
  cl_context context;
  cl_command_queue queue;
  clSetKernelArgMemPointerINTEL_fn set_pointer;
} cpu;

std::atomic<int> live_modules, live_kernels, live_logs, modules_built;

// Never destroyed, since tensors outlive every static object.
auto& allocations = *new std::map<const char*, size_t, std::greater<>>;
std::mutex allocations_mutex;

}  // namespace

struct _ze_driver_handle_t {
} driver;
struct _ze_device_handle_t {
} devices[2];
struct _ze_context_handle_t {};
struct _ze_event_pool_handle_t {};
struct _ze_event_handle_t {
  std::atomic<bool> signalled{false};
};
struct _ze_command_list_handle_t {
  ze_device_handle_t device;
};
struct _ze_module_build_log_handle_t {
  std::string text;
};
struct _ze_module_handle_t {
  cl_program program;
  ze_device_handle_t device;
};
struct _ze_kernel_handle_t {
  cl_kernel kernel;
  ze_device_handle_t device;
  size_t group[3];
};

namespace {

// For the calls that have nothing to do, whatever their parameters.
constexpr auto succeed = [](auto...) { return kOk; };
constexpr auto none = [](auto, uint32_t* count, auto*) { return *count = 0, kOk; };
constexpr auto destroy = [](auto* handle) { return delete handle, kOk; };

// Level Zero's lists are asked for twice: for their length, and then for their items.
template <class Item, class Fill>
ze_result_t list(uint32_t length, uint32_t* count, Item* items, Fill fill) {
  if (!items || *count == 0 || *count > length) *count = length;
  for (uint32_t index = 0; items && index < *count; ++index) fill(items[index], index);
  return kOk;
}

template <class Properties>
Properties& cleared(Properties* properties) {
  return *properties = Properties{properties->stype, properties->pNext};
}

ze_result_t init(ze_init_flags_t) {
  if (cpu.queue) return kOk;
  cl_platform_id platforms[8];
  cl_uint count = 0;
  clGetPlatformIDs(8, platforms, &count);
  for (cl_uint index = 0; index < count; ++index) {
    if (clGetDeviceIDs(platforms[index], CL_DEVICE_TYPE_CPU, 1, &cpu.device, nullptr) != CL_SUCCESS) continue;
    cpu.context = clCreateContext(nullptr, 1, &cpu.device, nullptr, nullptr, nullptr);
    cpu.queue = clCreateCommandQueueWithProperties(cpu.context, cpu.device, nullptr, nullptr);
    cpu.set_pointer = reinterpret_cast<clSetKernelArgMemPointerINTEL_fn>(
        clGetExtensionFunctionAddressForPlatform(platforms[index], "clSetKernelArgMemPointerINTEL"));
    return kOk;
  }
  return ZE_RESULT_ERROR_UNINITIALIZED;
}

ze_result_t describe_device(ze_device_handle_t device, ze_device_properties_t* out) {
  auto& properties = cleared(out);
  properties.type = ZE_DEVICE_TYPE_GPU;
  properties.vendorId = 0x8086, properties.deviceId = 0x0bd5;  // A Max 1550.
  properties.maxMemAllocSize = uint64_t(1) << 36;
  properties.numSlices = properties.numSubslicesPerSlice = properties.timerResolution = 1;
  properties.numEUsPerSubslice = properties.numThreadsPerEU = 8, properties.physicalEUSimdWidth = 16;
  properties.timestampValidBits = properties.kernelTimestampValidBits = 32;
  properties.uuid.id[0] = 1 + (device - devices);
  std::strcpy(properties.name, "The CPU as a GPU");
  return kOk;
}

ze_result_t describe_compute(ze_device_handle_t, ze_device_compute_properties_t* out) {
  auto& properties = cleared(out);
  properties.maxTotalGroupSize = kMostWorkItems;
  properties.maxGroupSizeX = properties.maxGroupSizeY = properties.maxGroupSizeZ = kMostWorkItems;
  properties.maxGroupCountX = properties.maxGroupCountY = properties.maxGroupCountZ = UINT32_MAX;
  properties.maxSharedLocalMemory = kLocalBytes;
  properties.numSubGroupSizes = 2, properties.subGroupSizes[0] = 16, properties.subGroupSizes[1] = 32;
  return kOk;
}

ze_result_t allocate(size_t size, void** memory) {
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
  const std::lock_guard lock(allocations_mutex);
  allocations[static_cast<char*>(*memory = mapped)] = size;
  return kOk;
}

ze_result_t release(ze_context_handle_t, void* memory) {
  const std::lock_guard lock(allocations_mutex);
  const auto found = allocations.extract(static_cast<char*>(memory));
  return found && munmap(memory, found.mapped()) == 0 ? kOk : ZE_RESULT_ERROR_INVALID_ARGUMENT;
}

bool is_allocated(const void* address) {
  const std::lock_guard lock(allocations_mutex);
  const auto found = allocations.lower_bound(static_cast<const char*>(address));
  return found != allocations.end() && address < found->first + found->second;
}

ze_result_t create_module(ze_context_handle_t, ze_device_handle_t device, const ze_module_desc_t* description,
                          ze_module_handle_t* module, ze_module_build_log_handle_t* log) {
  std::string flags = std::regex_replace(description->pBuildFlags, std::regex("-ze-opt-\\S+"), "");
  flags = std::regex_replace(flags, std::regex("-ze-"), "-cl-");
  cl_int result = CL_SUCCESS;
  const cl_program program =
      clCreateProgramWithIL(cpu.context, description->pInputModule, description->inputSize, &result);
  std::string text(1 << 16, '\0');
  if (program) {
    result = clBuildProgram(program, 1, &cpu.device, flags.c_str(), nullptr, nullptr);
    clGetProgramBuildInfo(program, cpu.device, CL_PROGRAM_BUILD_LOG, text.size(), text.data(), nullptr);
  }
  if (log) *log = new _ze_module_build_log_handle_t{text.c_str()}, ++live_logs;
  if (result != CL_SUCCESS) return clReleaseProgram(program), ZE_RESULT_ERROR_MODULE_BUILD_FAILURE;
  *module = new _ze_module_handle_t{program, device}, ++live_modules, ++modules_built;
  return kOk;
}

ze_result_t create_kernel(ze_module_handle_t module, const ze_kernel_desc_t* description, ze_kernel_handle_t* out) {
  const cl_kernel kernel = clCreateKernel(module->program, description->pKernelName, nullptr);
  if (!kernel) return ZE_RESULT_ERROR_INVALID_KERNEL_NAME;
  *out = new _ze_kernel_handle_t{kernel, module->device, {1, 1, 1}}, ++live_kernels;
  return kOk;
}

ze_result_t describe_kernel(ze_kernel_handle_t handle, ze_kernel_properties_t* out) {
  auto& properties = cleared(out);
  const size_t group = kMostWorkItems;
  size_t required = 0, widest = 0;
  cl_ulong local_bytes = 0;
  clGetKernelInfo(handle->kernel, CL_KERNEL_NUM_ARGS, sizeof(cl_uint), &properties.numKernelArgs, nullptr);
  clGetKernelWorkGroupInfo(handle->kernel, cpu.device, CL_KERNEL_LOCAL_MEM_SIZE, sizeof local_bytes, &local_bytes,
                           nullptr);
  clGetKernelSubGroupInfo(handle->kernel, cpu.device, CL_KERNEL_COMPILE_SUB_GROUP_SIZE_INTEL, 0, nullptr,
                          sizeof required, &required, nullptr);
  clGetKernelSubGroupInfo(handle->kernel, cpu.device, CL_KERNEL_MAX_SUB_GROUP_SIZE_FOR_NDRANGE, sizeof group, &group,
                          sizeof widest, &widest, nullptr);
  properties.requiredSubgroupSize = required, properties.maxSubgroupSize = widest;
  properties.maxNumSubgroups = kMostWorkItems / widest, properties.localMemSize = local_bytes;
  return kOk;
}

ze_result_t set_argument(ze_kernel_handle_t handle, uint32_t index, size_t size, const void* value) {
  // OpenCL accepts an address only for a parameter that is a global pointer.
  if (value && cpu.set_pointer(handle->kernel, index, &cpu) == CL_SUCCESS) {
    if (size != sizeof(void*)) return ZE_RESULT_ERROR_INVALID_KERNEL_ARGUMENT_SIZE;
    const void* address = *static_cast<void* const*>(value);
    const bool valid = (!address || is_allocated(address)) && !cpu.set_pointer(handle->kernel, index, address);
    return valid ? kOk : ZE_RESULT_ERROR_INVALID_ARGUMENT;
  }
  cl_int result = clSetKernelArg(handle->kernel, index, size, value);
  // SYCL cannot tell a 64-bit zero from a null pointer, and passes both as no value. Intel's driver accepts that.
  const uint64_t zero = 0;
  if (result != CL_SUCCESS && !value && size == sizeof zero)
    result = clSetKernelArg(handle->kernel, index, size, &zero);
  if (result == CL_INVALID_ARG_INDEX) return ZE_RESULT_ERROR_INVALID_KERNEL_ARGUMENT_INDEX;
  return result == CL_SUCCESS ? kOk : ZE_RESULT_ERROR_INVALID_KERNEL_ARGUMENT_SIZE;
}

ze_result_t signal(ze_event_handle_t event) {
  if (event) event->signalled = true;
  return kOk;
}

ze_result_t launch(ze_command_list_handle_t list, ze_kernel_handle_t handle, const ze_group_count_t* counts,
                   ze_event_handle_t done, uint32_t, ze_event_handle_t*) {
  if (list->device != handle->device) return ZE_RESULT_ERROR_INVALID_ARGUMENT;
  const size_t* group = handle->group;
  const size_t global[] = {counts->groupCountX * group[0], counts->groupCountY * group[1],
                           counts->groupCountZ * group[2]};
  if (clEnqueueNDRangeKernel(cpu.queue, handle->kernel, 3, nullptr, global, group, 0, nullptr, nullptr)) {
    return ZE_RESULT_ERROR_INVALID_ARGUMENT;
  }
  return clFinish(cpu.queue) ? ZE_RESULT_ERROR_DEVICE_LOST : signal(done);
}

void fill(ze_global_dditable_t& table) { table.pfnInit = init; }

void fill(ze_driver_dditable_t& table) {
  table.pfnGet = [](uint32_t* count, ze_driver_handle_t* out) {
    return list(1, count, out, [](auto& item, int) { item = &driver; });
  };
  table.pfnGetApiVersion = [](auto, ze_api_version_t* version) { return *version = ZE_API_VERSION_1_3, kOk; };
  table.pfnGetProperties = [](auto, auto* out) { return cleared(out).driverVersion = 0x01038000, kOk; };
  table.pfnGetExtensionProperties = none;
  table.pfnGetExtensionFunctionAddress = [](auto...) { return ZE_RESULT_ERROR_INVALID_ARGUMENT; };
}

void fill(ze_device_dditable_t& table) {
  table.pfnGet = [](auto, uint32_t* count, ze_device_handle_t* out) {
    return list(2, count, out, [](auto& item, int index) { item = devices + index; });
  };
  table.pfnGetProperties = describe_device;
  table.pfnGetComputeProperties = describe_compute;
  table.pfnGetCommandQueueGroupProperties = [](auto, uint32_t* count, auto* out) {
    return list(1, count, out, [](auto& group, int) {
      cleared(&group).flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE | ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY;
      group.numQueues = 1;
    });
  };
  table.pfnGetMemoryProperties = [](auto, uint32_t* count, auto* out) {
    return list(1, count, out, [](auto& memory, int) { cleared(&memory).totalSize = uint64_t(1) << 36; });
  };
  table.pfnGetMemoryAccessProperties = [](auto, auto* out) {
    cleared(out).hostAllocCapabilities = ZE_MEMORY_ACCESS_CAP_FLAG_RW;
    return out->deviceAllocCapabilities = out->sharedSingleDeviceAllocCapabilities = ZE_MEMORY_ACCESS_CAP_FLAG_RW, kOk;
  };
  table.pfnGetModuleProperties = [](auto, auto* out) { return cleared(out).flags = ZE_DEVICE_MODULE_FLAG_FP16, kOk; };
  table.pfnGetImageProperties = [](auto, auto* out) { return cleared(out), kOk; };
  table.pfnGetSubDevices = none, table.pfnGetCacheProperties = none;
  table.pfnCanAccessPeer = [](auto, auto, ze_bool_t* can) { return *can = true, kOk; };
  table.pfnGetStatus = succeed;
}

void fill(ze_context_dditable_t& table) {
  table.pfnCreate = [](auto, auto, auto* out) { return *out = new _ze_context_handle_t, kOk; };
  table.pfnDestroy = destroy;
  table.pfnMakeMemoryResident = succeed;
}

void fill(ze_command_list_dditable_t& table) {
  table.pfnCreateImmediate = [](auto, auto device, auto, auto* out) {
    return *out = new _ze_command_list_handle_t{device}, kOk;
  };
  table.pfnDestroy = destroy;
  table.pfnAppendLaunchKernel = launch;
  table.pfnAppendBarrier = [](auto, auto done, auto, auto) { return signal(done); };
  table.pfnAppendSignalEvent = [](auto, auto done) { return signal(done); };
  table.pfnAppendWaitOnEvents = succeed;
}

void fill(ze_event_pool_dditable_t& table) {
  table.pfnCreate = [](auto, auto, auto, auto, auto* out) { return *out = new _ze_event_pool_handle_t, kOk; };
  table.pfnDestroy = destroy;
}

void fill(ze_event_dditable_t& table) {
  table.pfnCreate = [](auto, auto, auto* out) { return *out = new _ze_event_handle_t, kOk; };
  table.pfnDestroy = destroy;
  table.pfnHostSignal = signal;
  table.pfnHostReset = [](auto event) { return event->signalled = false, kOk; };
  table.pfnQueryStatus = [](auto event) { return event->signalled ? kOk : ZE_RESULT_NOT_READY; };
  table.pfnHostSynchronize = [](auto event, uint64_t timeout) {
    while (timeout == UINT64_MAX && !event->signalled) std::this_thread::yield();
    return event->signalled ? kOk : ZE_RESULT_NOT_READY;
  };
}

void fill(ze_mem_dditable_t& table) {
  table.pfnAllocShared = [](auto, auto, auto, size_t size, auto, auto, void** out) { return allocate(size, out); };
  table.pfnAllocDevice = [](auto, auto, size_t size, auto, auto, void** out) { return allocate(size, out); };
  table.pfnAllocHost = [](auto, auto, size_t size, auto, void** out) { return allocate(size, out); };
  table.pfnFree = release;
  table.pfnGetAllocProperties = [](auto, const void* address, auto* out, ze_device_handle_t* device) {
    cleared(out).type = is_allocated(address) ? ZE_MEMORY_TYPE_SHARED : ZE_MEMORY_TYPE_UNKNOWN;
    out->pageSize = 4096;
    if (device) *device = devices;
    return kOk;
  };
}

void fill(ze_module_dditable_t& table) {
  table.pfnCreate = create_module;
  table.pfnDestroy = [](auto module) { return clReleaseProgram(module->program), --live_modules, destroy(module); };
  table.pfnGetProperties = [](auto, auto* out) { return cleared(out), kOk; };
}

void fill(ze_module_build_log_dditable_t& table) {
  table.pfnDestroy = [](auto log) { return --live_logs, destroy(log); };
  table.pfnGetString = [](auto log, size_t* size, char* text) {
    if (text) std::strncpy(text, log->text.c_str(), *size);
    return *size = log->text.size() + 1, kOk;
  };
}

void fill(ze_kernel_dditable_t& table) {
  table.pfnCreate = create_kernel;
  table.pfnDestroy = [](auto handle) { return clReleaseKernel(handle->kernel), --live_kernels, destroy(handle); };
  table.pfnGetProperties = describe_kernel;
  table.pfnSetArgumentValue = set_argument;
  table.pfnSetIndirectAccess = succeed;
  table.pfnSetGroupSize = [](auto handle, uint32_t x, uint32_t y, uint32_t z) {
    if (uint64_t(x) * y * z > kMostWorkItems) return ZE_RESULT_ERROR_INVALID_GROUP_SIZE_DIMENSION;
    return handle->group[0] = x, handle->group[1] = y, handle->group[2] = z, kOk;
  };
  table.pfnGetName = [](auto handle, size_t* size, char* name) {
    return clGetKernelInfo(handle->kernel, CL_KERNEL_FUNCTION_NAME, name ? *size : 0, name, size), kOk;
  };
}

}  // namespace

#define TABLE(name, type) \
  ze_result_t zeGet##name##ProcAddrTable(ze_api_version_t, type* table) { return fill(*table), kOk; }

extern "C" {

TABLE(Global, ze_global_dditable_t)
TABLE(Driver, ze_driver_dditable_t)
TABLE(Device, ze_device_dditable_t)
TABLE(Context, ze_context_dditable_t)
TABLE(CommandList, ze_command_list_dditable_t)
TABLE(EventPool, ze_event_pool_dditable_t)
TABLE(Event, ze_event_dditable_t)
TABLE(Mem, ze_mem_dditable_t)
TABLE(Module, ze_module_dditable_t)
TABLE(ModuleBuildLog, ze_module_build_log_dditable_t)
TABLE(Kernel, ze_kernel_dditable_t)

// The loader insists on all its other tables too. The linker gives their names to this one.
ze_result_t empty_table(ze_api_version_t, void*) { return kOk; }

// For the tests: what is alive, and how many modules were ever built.
void test_driver_counts(int counts[4]) {
  counts[0] = live_modules, counts[1] = live_kernels, counts[2] = live_logs, counts[3] = modules_built;
}
}
