#include <string_view>

#include "base/system.h"
#include "bindings/common.h"
#include "tls/session.h"

namespace kvxferd {
namespace {

size_t send_from(TlsSession& session, int socket,
                 py::typing::Union<py::bytes, py::bytearray> given) {
  const auto data = given.cast<std::string_view>();
  const ssize_t sent = session.send(socket, std::as_bytes(std::span(data)));
  if (sent < 0) throw_errno("sending");
  return sent;
}

py::bytes receive_all(TlsSession& session, int socket) {
  const auto room = std::make_unique_for_overwrite<char[]>(TlsSession::kReceiveBytesMax);
  const std::span span(room.get(), TlsSession::kReceiveBytesMax);
  const ssize_t got = session.receive(socket, std::as_writable_bytes(span));
  if (got < 0) throw_errno("receiving");
  return {room.get(), static_cast<size_t>(got)};
}

}  // namespace

void bind_tls(py::module_& m) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const TlsError& error) {
      py::set_error(PyExc_ConnectionError, error.what());
    }
  });
  Shared<OpenSsl>(m, "OpenSsl").def(py::init<std::string>(), "path"_a);
  Shared<TlsContext>(m, "TlsContext")
      .def(py::init<std::shared_ptr<OpenSsl>>(), "openssl"_a)
      .def("use_certificate", &TlsContext::use_certificate, "path"_a)
      .def("use_key", &TlsContext::use_key, "path"_a)
      .def("trust", &TlsContext::trust, "path"_a);
  py::enum_<TlsSession::Awaits>(m, "Awaits")
      .value("NOTHING", TlsSession::Awaits::kNothing)
      .value("READABLE", TlsSession::Awaits::kReadable)
      .value("WRITABLE", TlsSession::Awaits::kWritable);
  Shared<TlsSession>(m, "TlsSession")
      .def(py::init<const TlsContext&, bool>(), "context"_a, "accepts"_a)
      .def("handshake", &TlsSession::handshake, "fd"_a)
      .def("send", &send_from, "fd"_a, "data"_a)
      .def("receive", &receive_all, "fd"_a);
}

}  // namespace kvxferd
