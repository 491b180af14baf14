// Native twins of `signature` and `build_program` in runtime/program.py, for calls that the host's speed bounds.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <cstring>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "tensors.h"

namespace polykernel {
namespace {

constexpr uint64_t kVectorBytes = 16;
constexpr uint64_t kLargestOffset = uint64_t{1} << 40;  // As in runtime/program.py.
constexpr size_t kMaxParameters = 64;

PyTypeObject* tensor_type = nullptr;
PyTypeObject* parameter_type = nullptr;
PyObject* requires_grad_name = nullptr;
PyObject* is_neg = nullptr;
PyObject* is_zero_tensor = nullptr;

bool connect(nb::handle tensor, nb::handle parameter, nb::object is_zero, nb::handle capsule) {
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return false;
  exchange = static_cast<ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  tensor_type = reinterpret_cast<PyTypeObject*>(tensor.ptr());
  parameter_type = reinterpret_cast<PyTypeObject*>(parameter.ptr());
  requires_grad_name = PyUnicode_InternFromString("requires_grad");
  is_neg = nb::getattr(tensor, "is_neg").release().ptr();
  is_zero_tensor = is_zero.release().ptr();
  return exchange->major == 1 && exchange->view != nullptr;
}

class Key {
 public:
  Key() { bytes_.reserve(512); }

  void add(PyObject* object, bool is_scalar = false) {
    if (Py_TYPE(object) == tensor_type || Py_TYPE(object) == parameter_type) return add_tensor(object);
    put(Py_TYPE(object));
    if (is_scalar) return;
    if (PyFloat_Check(object)) return put(PyFloat_AsDouble(object));
    if (PyLong_Check(object)) return put(nb::cast<int64_t>(nb::handle(object)));
    if (PyList_Check(object) || PyTuple_Check(object)) {
      put(PySequence_Fast_GET_SIZE(object));
      for (nb::handle item : nb::handle(object)) add(item.ptr());
      return;
    }
    // Of all other objects, only None and dtypes are valid arguments, and those live for ever.
    if (!PyUnicode_Check(object)) return put(object);
    Py_ssize_t size;
    const char* text = PyUnicode_AsUTF8AndSize(object, &size);
    if (text == nullptr) throw nb::python_error();
    put(size);
    bytes_.append(text, size);
  }

  nb::bytes finish() const { return nb::bytes(bytes_.data(), bytes_.size()); }

 private:
  template <typename Value>
  void put(Value value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  void add_tensor(PyObject* tensor) {
    const bool requires_grad = nb::getattr(tensor, nb::handle(requires_grad_name)).ptr() == Py_True;
    const bool negated = nb::handle(is_neg)(nb::handle(tensor)).ptr() == Py_True;
    const TensorView view = view_of(tensor);
    put(tensor_type);
    put(view.device_type), put(view.device_index), put(view.dtype), put(view.ndim);
    const bool lacks_memory =
        view.data == nullptr ||
        (view.address() < kLargestOffset && nb::handle(is_zero_tensor)(nb::handle(tensor)).ptr() == Py_True);
    const uint64_t misalignment = lacks_memory ? kVectorBytes : view.address() % kVectorBytes;
    put(static_cast<uint8_t>(misalignment * 4 + negated * 2 + requires_grad));
    for (int axis = 0; axis < view.ndim; ++axis) put(view.shape[axis]), put(view.strides[axis]);
  }

  std::string bytes_;
};

nb::bytes signature(nb::tuple args, nb::handle first_context, nb::handle second_context, uint64_t scalars) {
  Key key;
  key.add(first_context.ptr());
  key.add(second_context.ptr());
  for (nb::handle arg : args) key.add(arg.ptr(), scalars & 1), scalars >>= 1;
  return key.finish();
}

using Place = std::pair<size_t, int64_t>;  // A slot, and an offset in bytes.
using LaunchKernel = int (*)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                             unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream,
                             void** parameters, void** extra);

// runtime/plan.py's DriverLaunch.
struct DriverLaunch {
  explicit DriverLaunch(nb::handle from)
      : launch_kernel(reinterpret_cast<LaunchKernel>(nb::cast<uintptr_t>(from.attr("launch_kernel")))),
        function(reinterpret_cast<void*>(nb::cast<uintptr_t>(from.attr("function")))),
        grid(nb::cast<decltype(grid)>(from.attr("grid"))),
        threads(nb::cast<unsigned>(from.attr("threads"))),
        shared_bytes(nb::cast<unsigned>(from.attr("shared_bytes"))),
        pointers(nb::cast<std::vector<Place>>(from.attr("pointers"))),
        scalars(nb::cast<std::vector<uint64_t>>(from.attr("scalars"))),
        variables(nb::cast<decltype(variables)>(from.attr("variables"))),
        current_stream(from.attr("current_stream")),
        is_hooked(from.attr("is_hooked")) {
    if (pointers.size() + scalars.size() > kMaxParameters) throw nb::value_error("too many kernel parameters");
  }

  bool operator()(const nb::list& tensors) const {
    if (is_hooked().ptr() == Py_True) return false;
    uint64_t values[kMaxParameters];
    void* parameters[kMaxParameters];
    size_t count = 0;
    for (const auto& [slot, offset] : pointers) values[count++] = view_of(tensors[slot].ptr()).address() + offset;
    for (uint64_t scalar : scalars) values[count++] = scalar;
    for (const auto& [index, slot, format] : variables) {
      uint64_t& value = values[pointers.size() + index];
      if (format == 'f') {
        const float number = nb::cast<double>(tensors[slot]);
        std::memcpy(&value, &number, sizeof number);
      } else {
        value = format == 'i' ? nb::cast<int32_t>(tensors[slot]) : nb::cast<int64_t>(tensors[slot]);
      }
    }
    for (size_t index = 0; index < count; ++index) parameters[index] = &values[index];
    void* stream = reinterpret_cast<void*>(nb::cast<uintptr_t>(current_stream()));
    nb::gil_scoped_release unlocked;  // The driver blocks while its queue is full.
    const auto [x, y, z] = grid;
    return launch_kernel(function, x, y, z, threads, 1, 1, shared_bytes, stream, parameters, nullptr) == 0;
  }

  LaunchKernel launch_kernel;
  void* function;
  std::array<unsigned, 3> grid;
  unsigned threads, shared_bytes;
  std::vector<Place> pointers;
  std::vector<uint64_t> scalars;
  std::vector<std::tuple<size_t, size_t, char>> variables;
  nb::object current_stream, is_hooked;
};

// runtime/plan.py's AddressCall.
struct AddressCall {
  explicit AddressCall(nb::handle from)
      : function(from.attr("function")), pointers(nb::cast<decltype(pointers)>(from.attr("pointers"))) {
    for (nb::handle scalar : from.attr("scalars")) {
      scalars.emplace_back(nb::borrow(scalar), nb::cast<int64_t>(nb::getattr(scalar, "slot", nb::int_(-1))));
    }
  }

  void operator()(const nb::list& tensors) const {
    nb::list args;
    for (const auto& place : pointers) {
      args.append(place ? view_of(tensors[place->first].ptr()).address() + place->second : 0);
    }
    for (const auto& [value, slot] : scalars) args.append(slot < 0 ? value : nb::object(tensors[slot]));
    function(*args);
  }

  nb::object function;
  std::vector<std::optional<Place>> pointers;
  std::vector<std::pair<nb::object, int64_t>> scalars;  // A value, or the slot that has it.
};

class Program {
 public:
  Program(std::vector<size_t> lists, nb::object empty, std::vector<nb::tuple> allocations, nb::tuple steps,
          nb::object pick)
      : lists_(std::move(lists)), empty_(std::move(empty)), allocations_(std::move(allocations)), pick_(std::move(pick)) {
    for (nb::handle step : steps) {
      auto& [_, launch, call] = steps_.emplace_back(nb::borrow(step), std::nullopt, std::nullopt);
      if (nb::hasattr(step, "launch_kernel")) {
        launch.emplace(step);
      } else if (nb::hasattr(step, "pointers") && nb::hasattr(step, "function")) {
        call.emplace(step);
      }
    }
  }

  nb::object operator()(nb::args args) const {
    nb::list tensors = nb::steal<nb::list>(checked(PySequence_List(args.ptr())));
    for (size_t index : lists_) tensors.extend(args[index]);
    for (const nb::tuple& layout : allocations_) {
      tensors.append(nb::steal(checked(PyObject_CallObject(empty_.ptr(), layout.ptr()))));
    }
    // Python's way calls Triton's hooks. If the driver refuses, it mends that (a thread with no context) or raises.
    for (const auto& [step, launch, call] : steps_) {
      if (call) {
        (*call)(tensors);
      } else if (!launch || !(*launch)(tensors)) {
        step(tensors);
      }
    }
    return pick_(tensors);
  }

 private:
  static PyObject* checked(PyObject* result) {
    if (result == nullptr) throw nb::python_error();
    return result;
  }

  std::vector<size_t> lists_;
  nb::object empty_;
  std::vector<nb::tuple> allocations_;
  std::vector<std::tuple<nb::object, std::optional<DriverLaunch>, std::optional<AddressCall>>> steps_;
  nb::object pick_;
};

}  // namespace
}  // namespace polykernel

NB_MODULE(_launcher, module) {
  using namespace polykernel;
  nb::set_leak_warnings(false);  // Cached programs live until the process ends.
  module.def("connect", &connect, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("signature", &signature, nb::arg(), nb::arg().none(), nb::arg().none() = nb::none(), nb::arg() = 0);
  nb::class_<Program>(module, "Program")
      .def(nb::init<std::vector<size_t>, nb::object, std::vector<nb::tuple>, nb::tuple, nb::object>())
      .def("__call__", &Program::operator());
}
