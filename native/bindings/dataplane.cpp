// The data plane, with its events, statistics and trace.
#include "bindings/common.h"
#include "dataplane/common/data_plane.h"

template <>
struct pybind11::detail::type_caster<kvxferd::Counter> : type_caster<uint64_t> {
  static handle cast(const kvxferd::Counter& counter, return_value_policy, handle) {
    return PyLong_FromUnsignedLongLong(counter);
  }
};

namespace kvxferd {

KVXFERD_AS_TUPLE(Event, kind, subject, detail)

inline auto as_tuple(const TraceSpan& span) {
  const auto& [kind, rank, layer, bytes, began_ns, ended_ns] = span;
  return std::tuple(static_cast<int>(kind), rank, layer, bytes, began_ns, ended_ns);
}

void bind_dataplane(py::module_& m) {
  m.attr("DELAY_BOUNDS_US") = Histogram::kBoundsUs;
  py::class_<Histogram>(m, "Histogram")
      .def_readonly("counts", &Histogram::counts)
      .def_property_readonly("seconds", [](const Histogram& h) { return h.sum_ns * 1e-9; });
  py::class_<Stats>(m, "Stats")
      .def_readonly("sent_bytes", &Stats::sent_bytes)
      .def_readonly("received_bytes", &Stats::received_bytes)
      .def_readonly("sent_wire_bytes", &Stats::sent_wire_bytes)
      .def_readonly("received_wire_bytes", &Stats::received_wire_bytes)
      .def_readonly("loaded_bytes", &Stats::loaded_bytes)
      .def_readonly("saved_bytes", &Stats::saved_bytes)
      .def_readonly("stale_frames", &Stats::stale_frames)
      .def_readonly("signals_read", &Stats::signals_read)
      .def_readonly("signals_ignored", &Stats::signals_ignored)
      .def_readonly("signals_malformed", &Stats::signals_malformed)
      .def_readonly("signal_to_send", &Stats::signal_to_send)
      .def_readonly("gate_waits", &Stats::gate_waits)
      .def_readonly("gate_deadlines", &Stats::gate_deadlines)
      .def_readonly("ring_waits", &Stats::ring_waits);
  py::enum_<EventKind>(m, "EventKind")
      .value("COMPLETE", EventKind::kComplete)
      .value("DAMAGED", EventKind::kDamaged)
      .value("INVALID", EventKind::kInvalid)
      .value("LINK_CLOSED", EventKind::kLinkClosed)
      .value("LINK_DAMAGED", EventKind::kLinkDamaged)
      .value("SAVED", EventKind::kSaved)
      .value("PASSED", EventKind::kPassed)
      .value("ROUTE_FAILED", EventKind::kRouteFailed);
  const auto set_rates = [](DataPlane& self, uint64_t send, uint64_t load) {
    self.send_rate.set(send);
    self.load_rate.set(load);
  };
  const auto send_rate = "send_bytes_per_second"_a, load_rate = "load_bytes_per_second"_a;
  Shared<DataPlane>(m, "DataPlane")
      .def(py::init<uint64_t, uint64_t, bool>(), send_rate, load_rate, "short_first"_a)
      .def("set_rates", set_rates, send_rate, load_rate)
      .def("descriptors", [](DataPlane& self) { return self.events.descriptors(); })
      .def("take_events", [](DataPlane& self) { return self.events.take(); })
      .def("stats", [](DataPlane& self) { return self.stats; })
      .def(
          "trace", [](DataPlane& self, bool on) { self.trace.turn(on); }, "on"_a)
      .def("take_spans", [](DataPlane& self) { return self.trace.take(); });
}

}  // namespace kvxferd
