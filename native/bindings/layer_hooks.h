// The base class of kvxferd.Step, with the three calls that an engine makes in every layer.
//
// They are plain C methods. An engine runs a whole layer between two of them, so they always find
// the processor's caches cold, and a Python frame with pybind11's dispatch would cost half as much
// again as the signal's system call. kvxferd/_client/step.py says what each call means.
#pragma once

#include <optional>

#include "bindings/common.h"
#include "engine/timeline.h"

namespace kvxferd::layer_hooks {

enum class Hook { kLayerWritten, kAttentionStart, kAttentionEnd };

struct OpenStep {
  py::object owner;  // of the timeline
  Timeline& timeline;
  bool synchronous;  // these two are the timeline's, and spare each call its cache misses
  const std::atomic<Interest>& interest;
  std::shared_ptr<Signaller> signaller;  // null if this step sends no signals
  uint64_t number;
  long first_layer, layers;
  py::object current_stream;
};

struct Object {
  PyObject base;
  std::shared_ptr<const OpenStep> step;  // null outside the `with` block
  bool attention_started;
};

inline Object& object(PyObject* self) { return *reinterpret_cast<Object*>(self); }

inline void run(const OpenStep& step, Hook hook, uint32_t layer, bool written) {
  Timeline& timeline = step.timeline;
  written = step.signaller && (written || hook == Hook::kLayerWritten);
  if (step.interest.load() == Interest::kSteps) hook = Hook::kLayerWritten;
  if (!written && hook == Hook::kLayerWritten) return;
  const bool starts = hook == Hook::kAttentionStart;
  if (step.synchronous) {
    if (written) step.signaller->signal(layer);
    if (hook != Hook::kLayerWritten) timeline.attention(0, step.number, layer, starts);
    return;
  }
  const auto stream = step.current_stream().cast<Stream>();
  const py::gil_scoped_release released;  // recording an event can wait for room in a queue
  if (hook == Hook::kLayerWritten) return timeline.layer_written(stream, step.signaller, layer);
  timeline.written_and_attention(stream, written ? step.signaller : nullptr, step.number, layer,
                                 starts);
}

// Whether the arguments are one int, and perhaps `written` as a bool.
inline bool are_plain(PyObject* const* arguments, Py_ssize_t count, PyObject* names) {
  if (count != 1 || !PyLong_CheckExact(arguments[0])) return false;
  static PyObject* const written = PyUnicode_InternFromString("written");
  return !names || (PyTuple_GET_SIZE(names) == 1 && PyBool_Check(arguments[1]) &&
                    PyTuple_GET_ITEM(names, 0) == written);
}

// Any unusual call goes through `Step._checked`, which has the error messages.
template <Hook hook>
PyObject* call(PyObject* self, PyObject* const* arguments, Py_ssize_t count, PyObject* names) {
  try {
    if (hook == Hook::kLayerWritten && count + (names ? PyTuple_GET_SIZE(names) : 0) != 1) {
      return PyErr_Format(PyExc_TypeError, "layer_written() takes one argument, the layer");
    }
    const auto step = object(self).step;  // a copy, since another thread may end the step
    long layer = -1;
    bool written = false;
    if (are_plain(arguments, count, names)) {
      int overflow;
      layer = PyLong_AsLongAndOverflow(arguments[0], &overflow);
      written = names && arguments[1] == Py_True;
    }
    if (!step || layer < step->first_layer || layer >= step->first_layer + step->layers) {
      const py::object check = py::handle(self).attr("_checked");
      PyObject* checked = PyObject_Vectorcall(check.ptr(), arguments, count, names);
      if (!checked) return nullptr;
      std::tie(layer, written) =
          py::reinterpret_steal<py::object>(checked).cast<std::pair<long, bool>>();
      if (!step) {
        throw std::runtime_error("the step is not open: call this inside its `with` block");
      }
    }
    if (hook == Hook::kAttentionStart) object(self).attention_started = true;
    run(*step, hook, static_cast<uint32_t>(layer - step->first_layer), written);
    Py_RETURN_NONE;
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <Hook hook>
PyMethodDef method(const char* name, const char* signature) {
  const auto function = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call<hook>));
  return {name, function, METH_FASTCALL | METH_KEYWORDS, signature};
}

inline PyObject* create(PyTypeObject* type, PyObject*, PyObject*) {
  PyObject* self = type->tp_alloc(type, 0);
  if (self) std::construct_at(&object(self).step);
  return self;
}

inline void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  std::destroy_at(&object(self).step);
  type->tp_free(self);
  Py_DECREF(type);
}

inline void bind(py::module_& m) {
  static PyMethodDef methods[] = {
      method<Hook::kLayerWritten>("layer_written", "layer_written($self, /, layer)\n--\n\n"),
      method<Hook::kAttentionStart>("attention_start",
                                    "attention_start($self, /, layer, *, written=False)\n--\n\n"),
      method<Hook::kAttentionEnd>("attention_end",
                                  "attention_end($self, /, layer, *, written=False)\n--\n\n"),
      {}};
  static PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(create)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                                {Py_tp_methods, methods},
                                {}};
  static PyType_Spec spec = {"kvxferd._native.LayerHooks", sizeof(Object), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  const py::handle type = PyType_FromSpec(&spec);
  if (!type) throw py::error_already_set();
  m.attr("LayerHooks") = type;
  const auto of = [type](py::handle hooks) -> Object& {
    if (!py::isinstance(hooks, type)) throw py::type_error("expected a LayerHooks");
    return object(hooks.ptr());
  };
  // These are functions, so that a step has no more public methods than its three hooks.
  const auto open = [of](py::handle hooks, py::typing::Union<Timeline> timeline,
                         OrNone<Signaller> signaller, uint64_t number, long first_layer,
                         long layers, py::typing::Callable<Stream()> current_stream) {
    auto& native = timeline.cast<Timeline&>();
    of(hooks).step = std::make_shared<OpenStep>(OpenStep{
        timeline, native, native.synchronous(), native.interest(), signaller.value_or(nullptr),
        number, first_layer, layers, std::move(current_stream)});
  };
  m.def("open_hooks", open, "hooks"_a, "timeline"_a, "signaller"_a, "step"_a, "first_layer"_a,
        "layers"_a, "current_stream"_a);
  m.def("close_hooks", [of](py::handle hooks) { of(hooks).step.reset(); }, "hooks"_a);
  const auto has_started = [of](py::handle hooks) { return of(hooks).attention_started; };
  m.def("attention_has_started", has_started, "hooks"_a);
}

}  // namespace kvxferd::layer_hooks
