// <torch/all.h> would do too, but takes several times as long to compile.
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "registration.h"
#include "softcap.h"

template <typename T>
static at::Tensor softcap_as(const at::Tensor& input, float cap) {
  const c10::DeviceGuard guard(input.device());
  const at::Tensor x = input.contiguous(), out = x.new_empty(x.sizes());
  if (x.numel() > 0) launch_softcap(x.const_data_ptr<T>(), out.mutable_data_ptr<T>(), x.numel(), cap);
  return out;
}

static at::Tensor softcap(const at::Tensor& x, double cap) {
  if (x.scalar_type() == at::kHalf) return softcap_as<c10::Half>(x, cap);
  if (x.scalar_type() == at::kBFloat16) return softcap_as<c10::BFloat16>(x, cap);
  TORCH_CHECK_TYPE(x.scalar_type() == at::kFloat, "x must be fp32, fp16 or bf16; got ", x.scalar_type());
  return softcap_as<float>(x, cap);
}

TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, ops) {
  ops.def("softcap(Tensor x, float cap) -> Tensor");
#if defined(CUDA_KERNEL)
  ops.impl("softcap", c10::kCUDA, &softcap);
#elif defined(CPU_KERNEL)
  ops.impl("softcap", c10::kCPU, &softcap);
#endif
}

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
