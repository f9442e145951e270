// The lengths and checksums around control messages. docs/protocol.md is the reference.
#pragma once

#include "bindings/common.h"

namespace kvxferd {

// A call with one argument, for less than pybind11's own takes.
inline py::object call_with(py::handle function, py::handle argument) {
  PyObject* const result = PyObject_CallOneArg(function.ptr(), argument.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

using ToBytes = py::typing::Callable<py::bytes(py::object)>;

// Encodes messages, and appends them to `out`, from whose start the caller sends.
class MessageWriter {
 public:
  MessageWriter(py::bytearray out, ToBytes encode)
      : out_(std::move(out)), encode_(std::move(encode)) {}

  // If encoding raises, nothing is appended.
  void write(const py::object& message);
  // The next write() calls it, once. It must not own this writer: the collector sees no such cycle.
  void on_next_write(py::typing::Callable<void()> notify) { notify_ = std::move(notify); }
  // Lets go of `out`. Further messages are dropped.
  void stop() { out_.reset(); }

  bool checked = false;

 private:
  std::optional<py::bytearray> out_;
  const ToBytes encode_;
  py::object notify_;
};

}  // namespace kvxferd
