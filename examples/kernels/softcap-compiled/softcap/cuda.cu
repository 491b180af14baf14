#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include "softcap.h"

constexpr int kThreads = 256;

template <typename T>
__global__ void softcap_kernel(const T* x, T* out, int64_t count, float cap) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < count) out[i] = cap * tanhf(static_cast<float>(x[i]) / cap);
}

template <typename T>
void launch_softcap(const T* x, T* out, int64_t count, float cap) {
  const int64_t blocks = (count + kThreads - 1) / kThreads;
  softcap_kernel<<<blocks, kThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(x, out, count, cap);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

INSTANTIATE_SOFTCAP
