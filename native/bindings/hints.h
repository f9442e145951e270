// A step's layer signals and attention hints as one plain C function, for adapters.
//
// It saves the Python frames, pybind11's dispatch, and asking twice for the current stream.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <optional>

#include "engine/timeline.h"

namespace kvxferd {

enum Hint : long { kWritten = 1, kAttentionStart = 2, kAttentionEnd = 4, kHintsPerLayer = 8 };

// The function takes one int: the layer, counted from the rank's first, times kHintsPerLayer, plus
// its hints.
inline pybind11::object fast_hints(pybind11::object owner, std::shared_ptr<Signaller> signaller,
                                   uint64_t step, pybind11::object current_stream) {
  struct Context {
    Timeline& timeline;
    pybind11::object owner;
    std::shared_ptr<Signaller> signaller;
    uint64_t step;
    pybind11::object current_stream;

    void give(long code) const {
      Stream stream{};
      std::optional<pybind11::gil_scoped_release> released;
      if (!timeline.synchronous()) {
        stream = current_stream().cast<Stream>();
        released.emplace();
      }
      const auto layer = static_cast<uint32_t>(code / kHintsPerLayer);
      if (code & kWritten && signaller) timeline.layer_written(stream, signaller, layer);
      if (code & kAttentionStart) timeline.attention(stream, step, layer, true);
      if (code & kAttentionEnd) timeline.attention(stream, step, layer, false);
    }
  };
  constexpr auto call = +[](PyObject* self, PyObject* argument) -> PyObject* {
    const long code = PyLong_AsLong(argument);
    if (code == -1 && PyErr_Occurred()) return nullptr;
    try {
      static_cast<Context*>(PyCapsule_GetPointer(self, nullptr))->give(code);
      Py_RETURN_NONE;
    } catch (pybind11::error_already_set& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  static PyMethodDef method = {"hints", call, METH_O, nullptr};
  const pybind11::capsule context(
      new Context{owner.cast<Timeline&>(), owner, std::move(signaller), step, current_stream},
      [](void* pointer) { delete static_cast<Context*>(pointer); });
  PyObject* function = PyCFunction_New(&method, context.ptr());
  if (function == nullptr) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(function);
}

}  // namespace kvxferd
