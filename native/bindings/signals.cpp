// Both ends of the layer signals.
#include "bindings/common.h"
#include "signals/outbound_table.h"
#include "signals/readers.h"
#include "signals/signal_timer.h"

namespace kvxferd {

KVXFERD_AS_TUPLE(Chunk, slot, cached, added)
KVXFERD_AS_TUPLE(Reach, handle, tokens)

void bind_signals(py::module_& m) {
  Shared<Signaller>(m, "Signaller")
      .def(py::init<int, uint64_t, uint32_t, Chunks>(), "queue"_a, "step"_a, "layers"_a, "chunks"_a)
      .def("finish", &Signaller::finish);
  py::class_<SignalTimer>(m, "SignalTimer")
      .def(py::init<>())
      .def("watch", &SignalTimer::watch, "signaller"_a, "layer_bytes"_a)
      .def("close", &SignalTimer::close, WithoutGil());
  py::class_<QueueGuard>(m, "QueueGuard")
      .def(py::init<std::shared_ptr<ControlTable>, int>(), "control_table"_a, "queue"_a)
      .def("close", &QueueGuard::close, WithoutGil());

  const auto declare = [](Steps& self, uint64_t step, uint32_t layers, const OutboundTable& streams,
                          const std::vector<Reach>& reaches, uint64_t run, Chunks chunks) {
    self.declare(step, layers, streams.bind(reaches), run, std::move(chunks));
  };
  Shared<Steps>(m, "Steps")
      .def(py::init<std::shared_ptr<DataPlane>>(), "data_plane"_a)
      .def("declare", declare, "step"_a, "layers"_a, "streams"_a, "reaches"_a, "run"_a, "chunks"_a)
      .def("end", &Steps::end, "step"_a)
      .def("in_doubt", &Steps::in_doubt);
  py::class_<QueueReader>(m, "QueueReader")
      .def(py::init<std::shared_ptr<Steps>, std::shared_ptr<ControlTable>, int, uint64_t>(),
           "steps"_a, "control_table"_a, "queue"_a, "attachment"_a)
      .def("error", &QueueReader::error)
      .def("close", &QueueReader::close, WithoutGil());
  py::class_<CounterReader>(m, "CounterReader")
      .def(py::init<std::shared_ptr<Steps>, int, int>(), "steps"_a, "step_fd"_a, "layer_fd"_a)
      .def("follow", &CounterReader::follow, "step"_a, "value"_a, "first_layer"_a)
      .def("unfollow", &CounterReader::unfollow, "step"_a)
      .def("close", &CounterReader::close, WithoutGil());
}

}  // namespace kvxferd
