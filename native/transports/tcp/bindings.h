#pragma once

#include <pybind11/pybind11.h>

#include "transports/tcp/transport.h"

namespace kvxferd {

inline void bind_tcp_transport(pybind11::module_& m) {
  pybind11::class_<TcpTransport, Transport, std::shared_ptr<TcpTransport>>(m, "TcpTransport")
      .def(pybind11::init<>());
}

}  // namespace kvxferd
