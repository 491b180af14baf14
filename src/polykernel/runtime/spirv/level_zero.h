// From SPIR-V to SYCL's kernels, through Level Zero.
#pragma once

#include <level_zero/ze_api.h>

#include <sycl/ext/oneapi/backend/level_zero.hpp>

#include "driver.h"

#define ZE(function) function_in<decltype(function)>("libze_loader.so.1", #function)

namespace polykernel::level_zero {

constexpr auto kBackend = sycl::backend::ext_oneapi_level_zero;
constexpr auto kTransfer = sycl::ext::oneapi::level_zero::ownership::transfer;

inline std::string name_of(ze_result_t result) {
  switch (result) {
    POLYKERNEL_NAME_OF(ZE_RESULT_ERROR_DEVICE_LOST)
    POLYKERNEL_NAME_OF(ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY)
    POLYKERNEL_NAME_OF(ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)
    POLYKERNEL_NAME_OF(ZE_RESULT_ERROR_MODULE_BUILD_FAILURE)
    POLYKERNEL_NAME_OF(ZE_RESULT_ERROR_MODULE_LINK_FAILURE)
    POLYKERNEL_NAME_OF(ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE)
    POLYKERNEL_NAME_OF(ZE_RESULT_ERROR_UNINITIALIZED)
    POLYKERNEL_NAME_OF(ZE_RESULT_ERROR_UNSUPPORTED_VERSION)
    POLYKERNEL_NAME_OF(ZE_RESULT_ERROR_UNSUPPORTED_FEATURE)
    POLYKERNEL_NAME_OF(ZE_RESULT_ERROR_INVALID_ARGUMENT)
    POLYKERNEL_NAME_OF(ZE_RESULT_ERROR_INVALID_NULL_HANDLE)
    POLYKERNEL_NAME_OF(ZE_RESULT_ERROR_INVALID_NULL_POINTER)
    POLYKERNEL_NAME_OF(ZE_RESULT_ERROR_INVALID_SIZE)
    POLYKERNEL_NAME_OF(ZE_RESULT_ERROR_INVALID_ENUMERATION)
    POLYKERNEL_NAME_OF(ZE_RESULT_ERROR_INVALID_NATIVE_BINARY)
    POLYKERNEL_NAME_OF(ZE_RESULT_ERROR_INVALID_KERNEL_NAME)
    POLYKERNEL_NAME_OF(ZE_RESULT_ERROR_INVALID_MODULE_UNLINKED)
    POLYKERNEL_NAME_OF(ZE_RESULT_ERROR_UNKNOWN)
    default: return "ze_result_t " + std::to_string(result);
  }
}

inline void check(ze_result_t result, const char* failure, const std::string& log) {
  if (result != ZE_RESULT_SUCCESS) throw Error{name_of(result), failure, log};
}

inline std::string take_text(ze_module_build_log_handle_t log) {
  size_t size = 0;
  if (!log) return "";
  ZE(zeModuleBuildLogGetString)(log, &size, nullptr);
  std::string text(size, '\0');
  ZE(zeModuleBuildLogGetString)(log, &size, text.data());
  ZE(zeModuleBuildLogDestroy)(log);
  return text.c_str();
}

inline Build build(const sycl::context& context, const sycl::device& device, const std::string& spirv,
                   const std::string& flags) {
  // Without the second, Arc's compiler keeps offsets from a pointer in 32 bits.
  const std::string all_flags =
      "-ze-fp32-correctly-rounded-divide-sqrt -ze-opt-greater-than-4GB-buffer-required " + flags;
  ze_module_desc_t description{};
  description.stype = ZE_STRUCTURE_TYPE_MODULE_DESC;
  description.format = ZE_MODULE_FORMAT_IL_SPIRV;
  description.inputSize = spirv.size();
  description.pInputModule = reinterpret_cast<const uint8_t*>(spirv.data());
  description.pBuildFlags = all_flags.c_str();
  ze_module_handle_t module = nullptr;
  ze_module_build_log_handle_t log = nullptr;
  const ze_result_t result = ZE(zeModuleCreate)(sycl::get_native<kBackend>(context),
                                                sycl::get_native<kBackend>(device), &description, &module, &log);
  const std::string text = take_text(log);
  check(result, "the driver cannot build the module", text);
  const auto bundle =
      sycl::make_kernel_bundle<kBackend, sycl::bundle_state::executable>({module, kTransfer}, context);
  return {context, device, bundle, text};
}

inline DriverKernel find(const Build& build, const std::string& name) {
  ze_kernel_desc_t description{};
  description.stype = ZE_STRUCTURE_TYPE_KERNEL_DESC;
  description.pKernelName = name.c_str();
  ze_kernel_handle_t kernel = nullptr;
  const ze_module_handle_t module = sycl::get_native<kBackend>(build.bundle).at(0);
  check(ZE(zeKernelCreate)(module, &description, &kernel), "the driver cannot make the kernel", build.log);
  const sycl::kernel owner = sycl::make_kernel<kBackend>({build.bundle, kernel, kTransfer}, build.context);
  ze_kernel_properties_t properties{};
  properties.stype = ZE_STRUCTURE_TYPE_KERNEL_PROPERTIES;
  check(ZE(zeKernelGetProperties)(kernel, &properties), "the driver cannot describe the kernel", build.log);
  return {owner, properties.localMemSize};
}

}  // namespace polykernel::level_zero
