#include "bindings/common.h"
#include "dataplane/data_plane.h"

namespace kvxferd {

void bind_stats(py::module_& m) {
  m.attr("DELAY_BOUNDS_US") = Histogram::kBoundsUs;
  py::class_<Histogram>(m, "Histogram")
      .def_readonly("counts", &Histogram::counts)
      .def_property_readonly("seconds", [](const Histogram& h) { return h.sum_ns * 1e-9; });
  py::class_<Stats>(m, "Stats")
      .def_readonly("sent_bytes", &Stats::sent_bytes)
      .def_readonly("inbound_bytes", &Stats::inbound_bytes)
      .def_readonly("saved_bytes", &Stats::saved_bytes)
      .def_readonly("stale_frames", &Stats::stale_frames)
      .def_readonly("signals_read", &Stats::signals_read)
      .def_readonly("signals_ignored", &Stats::signals_ignored)
      .def_readonly("signals_malformed", &Stats::signals_malformed)
      .def_readonly("signal_to_send", &Stats::signal_to_send)
      .def_readonly("gate_waits", &Stats::gate_waits)
      .def_readonly("gate_deadlines", &Stats::gate_deadlines)
      .def_readonly("ring_waits", &Stats::ring_waits);
}

}  // namespace kvxferd
