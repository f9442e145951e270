// The native threads in an engine's process.
#include "bindings/common.h"
#include "bindings/layer_hooks.h"
#include "engine/device_copier.h"
#include "engine/timeline.h"

namespace kvxferd {
namespace {

using AxisRows = std::vector<std::tuple<uint64_t, int64_t>>;
using TensorRows = std::vector<std::tuple<uint64_t, uintptr_t, uint64_t, AxisRows>>;

// Recording an event can wait for room in the device's queue, so it goes without the GIL. On a CPU
// the call is short, and winning the GIL back might not be.
template <typename Result, typename... Arguments>
auto recording(Result (Timeline::*method)(Arguments...)) {
  return [method](Timeline& timeline, Arguments... arguments) {
    std::optional<py::gil_scoped_release> released;
    if (!timeline.synchronous()) released.emplace();
    return (timeline.*method)(std::move(arguments)...);
  };
}

template <typename Threads>
bool close_within(Threads& threads, double seconds) {
  return threads.close(to_ns(seconds));
}

}  // namespace

void bind_engine(py::module_& m) {
  py::class_<Timeline>(m, "Timeline")
      .def(py::init<std::shared_ptr<Device>, std::shared_ptr<DeviceProgress>>())
      .def_property_readonly("synchronous", &Timeline::synchronous)
      .def("mark", recording(&Timeline::mark))
      .def("begin_step",
           [](Timeline& timeline, uint64_t step, uint64_t tokens, std::vector<int32_t> dp_tokens,
              std::vector<int32_t> dp_is_decode) {
             timeline.begin_step(step, {tokens, std::move(dp_tokens), std::move(dp_is_decode)});
           })
      .def("end_step", recording(&Timeline::end_step))
      .def("attention", recording(&Timeline::attention))
      .def("barrier", &Timeline::barrier)
      .def("close", &close_within<Timeline>, WithoutGil());
  layer_hooks::bind(m);
  py::class_<DeviceCopier>(m, "DeviceCopier")
      .def(py::init([](std::shared_ptr<Device> device, std::shared_ptr<ControlTable> control_table,
                       std::shared_ptr<DeviceProgress> device_progress, std::shared_ptr<Ring> ring,
                       const TensorRows& rows) {
        std::vector<Tensor> tensors;
        for (const auto& [offset, address, item_bytes, axes] : rows) {
          tensors.push_back({offset, address, item_bytes, records<Axis>(axes)});
        }
        py::gil_scoped_release pinning_is_slow;
        return std::make_unique<DeviceCopier>(std::move(device), std::move(control_table),
                                              std::move(device_progress), std::move(ring),
                                              Tensors(tensors));
      }))
      .def("borrow", &DeviceCopier::borrow, WithoutGil())
      .def("writes", &DeviceCopier::writes)
      .def("close", &close_within<DeviceCopier>, WithoutGil());
}

}  // namespace kvxferd
