// What each backend implements. Only the binding sees tensors, so these files compile in seconds.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstdint>

// Runs on the current device and stream. T is float, c10::Half or c10::BFloat16.
template <typename T>
void launch_softcap(const T* x, T* out, int64_t count, float cap);

#define INSTANTIATE_SOFTCAP                                                   \
  template void launch_softcap(const float*, float*, int64_t, float);         \
  template void launch_softcap(const c10::Half*, c10::Half*, int64_t, float); \
  template void launch_softcap(const c10::BFloat16*, c10::BFloat16*, int64_t, float);
