#pragma once

#include <pybind11/pybind11.h>

#include "transports/mooncake/transport.h"

namespace kvxferd {

inline void bind_mooncake_transport(pybind11::module_& m) {
  namespace py = pybind11;
  using namespace py::literals;
  m.attr("FRAME_SLOT_BYTES") = FrameSlots::kBytesEach;
  py::class_<Outbox, std::shared_ptr<Outbox>>(m, "Outbox")
      .def(py::init<std::shared_ptr<Mapping>>(), "memory"_a)
      .def("served_by", &Outbox::served_by, "engine"_a, "address"_a)
      .def("review", [](Outbox& self, double s) { self.review(s * 1e9); }, "seconds"_a);
  py::class_<Inbox, std::shared_ptr<Inbox>>(m, "Inbox")
      .def(py::init<std::shared_ptr<Mapping>>(), "memory"_a)
      .def("use_reader", &Inbox::use_reader, "workers"_a, "fd"_a)
      .def("review", [](Inbox& self, double s) { return self.review(s * 1e9); }, "seconds"_a);
  py::class_<MooncakeTransport, Transport, std::shared_ptr<MooncakeTransport>>(m,
                                                                               "MooncakeTransport")
      .def(py::init<std::shared_ptr<Outbox>, std::shared_ptr<Inbox>>(), "outbox"_a, "inbox"_a);
}

}  // namespace kvxferd
