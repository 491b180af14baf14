#include <cmath>

#include "softcap.h"

template <typename T>
void launch_softcap(const T* x, T* out, int64_t count, float cap) {
#pragma omp parallel for if (count > 32768)
  for (int64_t i = 0; i < count; ++i) out[i] = cap * std::tanh(static_cast<float>(x[i]) / cap);
}

INSTANTIATE_SOFTCAP
