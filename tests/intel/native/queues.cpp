// What torch's XPU build does with the SYCL runtime: in-order queues in a shared context, and memory for them.
#include <chrono>
#include <cstring>
#include <deque>
#include <sycl/sycl.hpp>
#include <thread>

namespace {

// Never destroyed, since tensors outlive every static object.
auto& queues = *new std::deque<sycl::queue>;

std::vector<sycl::device> devices() { return sycl::device::get_devices().at(0).get_platform().get_devices(); }

}  // namespace

extern "C" {

int device_count() { return sycl::device::get_devices().empty() ? 0 : devices().size(); }

sycl::queue* new_queue(int index, bool own_context) {
  const sycl::device device = devices().at(index);
  const sycl::context context = own_context ? sycl::context(device) : device.get_platform().khr_get_default_context();
  return &queues.emplace_back(context, device, sycl::property::queue::in_order());
}

bool is_level_zero(sycl::queue* queue) { return queue->get_backend() == sycl::backend::ext_oneapi_level_zero; }

size_t local_memory_bytes(sycl::queue* queue) {
  return queue->get_device().get_info<sycl::info::device::local_mem_size>();
}

void synchronize() {
  for (sycl::queue& queue : queues) queue.wait_and_throw();
}

// The host can read it too, as the stand-in for torch's own operators must.
void* allocate(size_t bytes) { return sycl::aligned_alloc_shared(64, bytes, queues.front()); }

void release(void* memory) {
  synchronize();
  sycl::free(memory, queues.front());
}

// Work that a later launch on the same queue must wait for.
void copy_after_a_pause(sycl::queue* queue, void* to, const void* from, size_t bytes) {
  queue->submit([&](sycl::handler& handler) {
    handler.host_task([=] {
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
      std::memcpy(to, from, bytes);
    });
  });
}
}
