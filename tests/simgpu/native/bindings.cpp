// The Python module `_simgpu`.

#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <thread>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "backend.h"
#include "device.h"
#include "memory.h"

namespace {

// DDP wants a timer for its device, for statistics alone.
struct NoTimer : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override {
    return std::nullopt;
  }
};

// A kernel that takes a nanosecond for each cycle.
void sleep_on_stream(int64_t cycles) {
  auto stream = sim::current_stream(sim::current_device());
  sim::launch(stream, [cycles] { std::this_thread::sleep_for(std::chrono::nanoseconds(cycles)); });
}

}  // namespace

PYBIND11_MODULE(_simgpu, module) {
  namespace py = pybind11;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  c10d::TimerRegistry()->Register(c10::kCUDA, [](c10::Device) { return std::make_unique<NoTimer>(); });

  py::class_<sim::Nccl, c10d::Backend, c10::intrusive_ptr<sim::Nccl>>(module, "ProcessGroupNCCL")
      .def(py::init([](c10::intrusive_ptr<c10d::Store> store, int rank, int size, py::object) {
        return c10::make_intrusive<sim::Nccl>(store, rank, size);
      }))
      .def("get_error", &sim::Nccl::getError, WithoutGil());

  module.def("start", [] { at::globalContext().lazyInitDevice(c10::kCUDA); });  // or no memory counts as pinned
  module.def("device_count", sim::device_count);
  module.def("current_device", sim::current_device);
  module.def("has_context", sim::has_context);
  module.def("is_bad_fork", sim::is_bad_fork);
  module.def("default_generator", sim::default_generator);
  module.def("synchronize", sim::synchronize, WithoutGil());
  module.def("sleep", sleep_on_stream);
  module.def("register_host", sim::register_host);
  module.def("unregister_host", sim::unregister_host);
  module.def("counters", sim::counters);
  module.def("resize_storage", [](const at::Tensor& over, size_t bytes) { sim::resize_storage(over.storage(), bytes); });
}
