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

// Nearly all events are completions, which Python gets first, as a list of ids.
inline auto take_events(DataPlane& data_plane) {
  std::pair<std::vector<uint64_t>, std::vector<Event>> taken;
  for (Event& event : data_plane.events.take()) {
    if (event.kind == EventKind::kComplete) {
      taken.first.push_back(event.subject);
    } else {
      taken.second.push_back(std::move(event));
    }
  }
  return taken;
}

inline auto as_tuple(const TraceSpan& span) {
  const auto& [kind, rank, layer, bytes, began_ns, ended_ns] = span;
  return std::tuple(static_cast<int>(kind), rank, layer, bytes, began_ns, ended_ns);
}

void bind_dataplane(py::module_& m) {
  const auto bounds_us = [](const Histogram& h) {
    return std::vector(h.bounds_us.begin(), h.bounds_us.end());
  };
  py::class_<Histogram>(m, "Histogram")
      .def_property_readonly("bounds_us", bounds_us)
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
      .def_readonly("exposed", &Stats::exposed)
      .def_readonly("gate_waits", &Stats::gate_waits)
      .def_readonly("gate_deadlines", &Stats::gate_deadlines)
      .def_readonly("ring_waits", &Stats::ring_waits);
  py::enum_<EventKind>(m, "EventKind")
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
      .def("take_events", &take_events)
      .def("stats", [](DataPlane& self) { return self.stats; })
      .def(
          "trace", [](DataPlane& self, bool on) { self.trace.turn(on); }, "on"_a)
      .def("take_spans", [](DataPlane& self) { return self.trace.take(); });
}

}  // namespace kvxferd
