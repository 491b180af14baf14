// Gives a CPU build of torch the device type "xpu". Its tensors are in SYCL's shared memory, and have the XPU
// dispatch key. Torch's own operators wait for the queues, and then run on the CPU.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/XPUHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <atomic>

// From queues.cpp, for whichever SYCL runtime is under test.
extern "C" int device_count();
extern "C" void synchronize();
extern "C" void* allocate(size_t bytes);
extern "C" void release(void* memory);

namespace {

constexpr auto kXpu = c10::DeviceType::XPU;
const c10::DispatchKeySet kKeys(c10::DispatchKey::XPU);

thread_local c10::DeviceIndex current = 0;
std::atomic<int64_t> bytes_ever_allocated = 0;

struct Guard : c10::impl::NoOpDeviceGuardImpl<kXpu> {
  c10::Device getDevice() const override { return {kXpu, current}; }
  void setDevice(c10::Device device) const override { current = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current = device.index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kXpu, std::exchange(current, device.index())};
  }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

// Torch looks it up by this name.
struct XPUHooks : at::XPUHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasXPU() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count(); }
  int32_t getGlobalIdxFromDevice(const c10::Device& device) const override { return device.index(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }
};

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* memory = bytes ? ::allocate(bytes) : nullptr;
    TORCH_CHECK(memory || !bytes, "SYCL cannot allocate ", bytes, " bytes");
    bytes_ever_allocated += bytes;
    return {memory, memory, release, {kXpu, current}};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<at::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, c10::dtype_or_default(dtype));
}

// The same memory as a CPU tensor.
at::Tensor on_host(const at::Tensor& tensor) {
  if (!tensor.is_xpu()) return tensor;
  at::Tensor alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.scalar_type());
  alias._set_neg(tensor.is_neg());
  return alias;
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool) {
  synchronize();
  if (to.numel()) on_host(to).copy_(on_host(from));
  return to;
}

const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef size, std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() == size) return tensor;
  const at::Tensor fresh = empty(size, tensor.scalar_type(), {}, tensor.device(), {}, format);
  if (const int64_t kept = std::min(tensor.numel(), fresh.numel())) {
    fresh.as_strided(kept, 1).copy_(tensor.as_strided(kept, 1));
  }
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(fresh.sizes(), fresh.strides(), 0);
  return tensor;
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  at::Tensor resized = resize(to, from.sizes(), {});
  return copy(resized, from, false);
}

void on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) { at::native::cpu_fallback(op, stack, true); }

}  // namespace

C10_REGISTER_GUARD_IMPL(XPU, Guard);

namespace at {
REGISTER_XPU_HOOKS(XPUHooks);
}

TORCH_LIBRARY_IMPL(aten, XPU, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy);
  library.impl("resize_", resize);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, XPU, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<on_cpu>()); }

extern "C" int exchange_device(int index) { return index < 0 ? current : std::exchange(current, index); }
extern "C" int64_t allocated_bytes() { return bytes_ever_allocated; }
