// Step.layer_written as a plain C function.
//
// An engine calls it once a layer, so it always finds the processor's caches cold. A Python frame
// and pybind11's dispatch then cost half as much again as the system call itself.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "signals/client.h"

namespace kvxferd {

// The function signals a layer that is given as one plain int of the open step. Any other call goes
// to `otherwise`, which checks it in full and has the error messages.
inline pybind11::object fast_layer_written(std::shared_ptr<Signaller> signaller, long first_layer,
                                           pybind11::object otherwise) {
  struct Context {
    std::shared_ptr<Signaller> signaller;
    long first_layer;
    pybind11::object otherwise;
  };
  constexpr auto call = +[](PyObject* self, PyObject* const* arguments, Py_ssize_t count,
                            PyObject* keywords) -> PyObject* {
    const auto& context = *static_cast<Context*>(PyCapsule_GetPointer(self, nullptr));
    if (count == 1 && !keywords && PyLong_CheckExact(arguments[0])) {
      int overflow;
      const long layer = PyLong_AsLongAndOverflow(arguments[0], &overflow);
      if (layer >= context.first_layer && context.signaller->signal(layer - context.first_layer)) {
        Py_RETURN_NONE;
      }
    }
    return PyObject_Vectorcall(context.otherwise.ptr(), arguments, count, keywords);
  };
  static PyMethodDef method = {"layer_written",
                               reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)),
                               METH_FASTCALL | METH_KEYWORDS, "See kvxferd.Step.layer_written."};
  const pybind11::capsule context(
      new Context{std::move(signaller), first_layer, std::move(otherwise)},
      [](void* pointer) { delete static_cast<Context*>(pointer); });
  PyObject* function = PyCFunction_New(&method, context.ptr());
  if (!function) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(function);
}

}  // namespace kvxferd
