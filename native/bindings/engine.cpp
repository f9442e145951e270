// The native threads in an engine's process.
#include "bindings/layer_hooks.h"
#include "bindings/records.h"
#include "engine/device_copier.h"
#include "engine/timeline.h"

namespace kvxferd {

KVXFERD_AS_TUPLE(Tensor, offset, address, item_bytes, axes)

namespace {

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

void begin_step(Timeline& timeline, uint64_t step, uint64_t tokens, std::vector<int32_t> dp_tokens,
                std::vector<int32_t> dp_is_decode) {
  timeline.begin_step(step, {tokens, std::move(dp_tokens), std::move(dp_is_decode)});
}

auto start_copier(std::shared_ptr<Device> device, std::shared_ptr<ControlTable> control_table,
                  std::shared_ptr<DeviceProgress> progress, std::shared_ptr<Ring> ring,
                  const std::vector<Tensor>& tensors) {
  py::gil_scoped_release pinning_is_slow;
  return std::make_unique<DeviceCopier>(device, control_table, progress, ring, Tensors(tensors));
}

}  // namespace

void bind_engine(py::module_& m) {
  py::class_<Timeline>(m, "Timeline")
      .def(py::init<std::shared_ptr<Device>, std::shared_ptr<DeviceProgress>>(), "device"_a,
           "progress"_a)
      .def_property_readonly("synchronous", &Timeline::synchronous)
      .def("record", recording(&Timeline::record), "stream"_a)
      .def("begin_step", &begin_step, "step"_a, "tokens"_a, "dp_tokens"_a, "dp_is_decode"_a)
      .def("end_step", recording(&Timeline::end_step), "stream"_a, "step"_a)
      .def("attention", recording(&Timeline::attention), "stream"_a, "step"_a, "layer"_a,
           "starts"_a)
      .def("barrier", &Timeline::barrier, "queue"_a, "attachment"_a, "runs"_a)
      .def("close", &close_within<Timeline>, "seconds"_a, WithoutGil());
  layer_hooks::bind(m);
  py::class_<DeviceCopier>(m, "DeviceCopier")
      .def(py::init(&start_copier), "device"_a, "control_table"_a, "progress"_a, "ring"_a,
           "tensors"_a)
      .def("borrow", &DeviceCopier::borrow, "shared_staging"_a, WithoutGil())
      .def("writes", &DeviceCopier::writes, "control_entry"_a)
      .def("close", &close_within<DeviceCopier>, "seconds"_a, WithoutGil());
}

}  // namespace kvxferd
