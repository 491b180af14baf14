// From SPIR-V to SYCL's kernels, through OpenCL.
#pragma once

#include <memory>
#include <sycl/backend/opencl.hpp>

#include "driver.h"

#define CL(function) function_in<decltype(function)>("libOpenCL.so.1", #function)

namespace polykernel::opencl {

constexpr auto kBackend = sycl::backend::opencl;

inline std::string name_of(cl_int result) {
  switch (result) {
    POLYKERNEL_NAME_OF(CL_COMPILER_NOT_AVAILABLE)
    POLYKERNEL_NAME_OF(CL_OUT_OF_RESOURCES)
    POLYKERNEL_NAME_OF(CL_OUT_OF_HOST_MEMORY)
    POLYKERNEL_NAME_OF(CL_BUILD_PROGRAM_FAILURE)
    POLYKERNEL_NAME_OF(CL_INVALID_VALUE)
    POLYKERNEL_NAME_OF(CL_INVALID_BINARY)
    POLYKERNEL_NAME_OF(CL_INVALID_BUILD_OPTIONS)
    POLYKERNEL_NAME_OF(CL_INVALID_PROGRAM)
    POLYKERNEL_NAME_OF(CL_INVALID_PROGRAM_EXECUTABLE)
    POLYKERNEL_NAME_OF(CL_INVALID_KERNEL_NAME)
    POLYKERNEL_NAME_OF(CL_INVALID_OPERATION)
    default: return "OpenCL error " + std::to_string(result);
  }
}

inline void check(cl_int result, const char* failure, const std::string& log) {
  if (result != CL_SUCCESS) throw Error{name_of(result), failure, log};
}

// SYCL counts a reference for every handle that it gives or takes, so ours are all released.
template <class Object>
std::unique_ptr<Object, cl_int (*)(Object*)> owned(Object* handle, cl_int (*release)(Object*)) {
  return {handle, release};
}

inline std::string log_of(cl_program program, cl_device_id device) {
  size_t size = 0;
  CL(clGetProgramBuildInfo)(program, device, CL_PROGRAM_BUILD_LOG, 0, nullptr, &size);
  std::string text(size, '\0');
  CL(clGetProgramBuildInfo)(program, device, CL_PROGRAM_BUILD_LOG, size, text.data(), nullptr);
  return text.c_str();
}

inline Build build(const sycl::context& context, const sycl::device& device, const std::string& spirv,
                   const std::string& flags) {
  const std::string all_flags = "-cl-fp32-correctly-rounded-divide-sqrt " + flags;
  const auto native_context = owned(sycl::get_native<kBackend>(context), CL(clReleaseContext));
  const auto native_device = owned(sycl::get_native<kBackend>(device), CL(clReleaseDevice));
  const cl_device_id target = native_device.get();
  cl_int result = CL_SUCCESS;
  const auto program = owned(CL(clCreateProgramWithIL)(native_context.get(), spirv.data(), spirv.size(), &result),
                             CL(clReleaseProgram));
  check(result, "the driver cannot read the module", "");
  result = CL(clBuildProgram)(program.get(), 1, &target, all_flags.c_str(), nullptr, nullptr);
  const std::string log = log_of(program.get(), target);
  check(result, "the driver cannot build the module", log);
  const auto bundle = sycl::make_kernel_bundle<kBackend, sycl::bundle_state::executable>(program.get(), context);
  return {context, device, bundle, log};
}

inline DriverKernel find(const Build& build, const std::string& name) {
  const auto program = owned(sycl::get_native<kBackend>(build.bundle).at(0), CL(clReleaseProgram));
  cl_int result = CL_SUCCESS;
  const auto kernel = owned(CL(clCreateKernel)(program.get(), name.c_str(), &result), CL(clReleaseKernel));
  check(result, "the driver cannot make the kernel", build.log);
  const auto device = owned(sycl::get_native<kBackend>(build.device), CL(clReleaseDevice));
  cl_ulong local_bytes = 0;
  result = CL(clGetKernelWorkGroupInfo)(kernel.get(), device.get(), CL_KERNEL_LOCAL_MEM_SIZE, sizeof local_bytes,
                                        &local_bytes, nullptr);
  check(result, "the driver cannot describe the kernel", build.log);
  return {sycl::make_kernel<kBackend>(kernel.get(), build.context), local_bytes};
}

}  // namespace polykernel::opencl
