#pragma once

#include <pybind11/pybind11.h>

#include "dataplane/outbound.h"
#include "transports/direct/transport.h"

namespace kvxferd {

inline void bind_direct_transport(pybind11::module_& m) {
  namespace py = pybind11;
  using namespace py::literals;
  py::class_<DirectRoute, std::shared_ptr<DirectRoute>>(m, "DirectRoute")
      .def(py::init<uint64_t>(), "number"_a)
      .def(
          "turn", [](DirectRoute& self, uint32_t bytes) { self.frame_bytes_max = bytes; },
          "frame_bytes_max"_a);
  py::class_<DirectSource, std::shared_ptr<DirectSource>>(m, "DirectSource")
      .def(py::init<uint64_t, uint64_t, uint32_t, int64_t>(), "id"_a, "rank"_a, "slots"_a,
           "overdue_ns"_a)
      .def(
          "turn_on",
          [](DirectSource& self, uint32_t bytes) {
            self.frame_bytes_max = bytes;
            self.on = true;
          },
          "frame_bytes_max"_a)
      .def("turn_off", [](DirectSource& self) { self.on = false; });
  py::class_<DirectTransport, Transport, std::shared_ptr<DirectTransport>>(m, "DirectTransport")
      .def(py::init<DataPlane&, const std::string&>(), "data_plane"_a, "name"_a)
      .def("add_route", &DirectTransport::add_route, "number"_a, "source"_a)
      .def("drop_route", &DirectTransport::drop_route, "number"_a);
}

}  // namespace kvxferd
