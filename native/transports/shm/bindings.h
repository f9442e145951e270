#pragma once

#include <pybind11/pybind11.h>

#include "transports/shm/transport.h"

namespace kvxferd {

inline void bind_shm_transport(pybind11::module_& m) {
  namespace py = pybind11;
  using namespace py::literals;
  const py::call_guard<py::gil_scoped_release> without_gil;
  const auto populate = [](Share& self, size_t at, size_t size) { self.cache.populate(at, size); };
  py::class_<Share, std::shared_ptr<Share>>(m, "Share")
      .def(py::init<int, int>(), "cache_fd"_a, "control_table_fd"_a)
      .def_property_readonly("size", [](Share& self) { return self.cache.size(); })
      .def("populate", populate, "offset"_a, "size"_a, without_gil);
  py::class_<ShmTransport, Transport, std::shared_ptr<ShmTransport>>(m, "ShmTransport")
      .def(py::init<>())
      .def("add_share", &ShmTransport::add_share, "id"_a, "share"_a)
      .def("drop_share", &ShmTransport::drop_share, "id"_a, without_gil);
}

}  // namespace kvxferd
