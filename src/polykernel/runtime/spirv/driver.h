// What the two ways to a driver, Level Zero and OpenCL, have in common.
#pragma once

#include <dlfcn.h>

#include <string>
#include <sycl/sycl.hpp>

namespace polykernel {

struct Error {
  std::string code, message, log;
};

// A module as one device's driver built it.
struct Build {
  sycl::context context;
  sycl::device device;
  sycl::kernel_bundle<sycl::bundle_state::executable> bundle;
  std::string log;
};

struct DriverKernel {
  sycl::kernel kernel;
  uint64_t own_local_bytes;  // Apart from what a launch adds.
};

inline decltype(dlopen)* open_library;
inline decltype(dlsym)* find_symbol;

// A loader is opened only for a queue of its own backend, so the other one need not be installed.
template <class Function>
Function* function_in(const char* library, const char* name) {
  void* handle = open_library(library, RTLD_NOW);
  void* found = handle ? find_symbol(handle, name) : nullptr;
  if (!found) throw Error{"ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE", std::string(library) + " has no " + name, ""};
  return reinterpret_cast<Function*>(found);
}

#define POLYKERNEL_NAME_OF(code) \
  case code: return #code;

}  // namespace polykernel
