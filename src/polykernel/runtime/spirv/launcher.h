// The launcher's C interface. A queue is a sycl::queue of the runtime that the library was built against.
// A function that returns int returns 0, or else sets this thread's error. Any thread may call any function.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct polykernel_module polykernel_module;
typedef struct polykernel_kernel polykernel_kernel;

// Call this first, with the addresses of dlopen and dlsym. Linking them would ask for a newer glibc than
// manylinux_2_28 has.
void polykernel_initialize(void* dlopen, void* dlsym);

// Copies the binary. A device's driver builds it when one of its kernels is first wanted there.
int polykernel_module_create(const void* spirv, size_t size, const char* flags, polykernel_module** module);

// Also destroys its kernels. Launches that are queued still finish.
void polykernel_module_destroy(polykernel_module* module);

// `sizes` has each argument's bytes, or 0 for a pointer. With `takes_local`, local memory follows them.
int polykernel_module_kernel(polykernel_module* module, const char* name, const uint8_t* sizes, size_t count,
                             bool takes_local, polykernel_kernel** kernel);

int polykernel_kernel_sub_group_size(polykernel_kernel* kernel, void* queue, uint32_t* size);

// `words` has each argument, in its low bytes; the grid's x, y and z; the warps; and the local memory's bytes.
int polykernel_kernel_launch(polykernel_kernel* kernel, void* queue, const uint64_t* words);

bool polykernel_queue_is_cpu(void* queue);

const char* polykernel_error_code(void);
const char* polykernel_error_message(void);
const char* polykernel_error_log(void);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
